"""From a method's settings to its modules."""

from .backbones import Backbone
from .method import Classifier, Context, Method
from .settings import MethodSettings
from .tida.method import Tida
from .tida.network import Network


def build_method(backbone: Backbone, settings: MethodSettings, context: Context) -> Method:
    return Tida(backbone, settings, context)


def build_classifier(backbone: Backbone, settings: MethodSettings, classes: int) -> Classifier:
    return Network(backbone, settings, classes)
