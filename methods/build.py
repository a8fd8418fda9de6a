"""From a method's settings to its modules."""

from collections.abc import Sequence

from ..data.taxonomy import Taxonomy
from .backbones import Backbone
from .discover.method import Discover
from .discover.network import DiscoverNetwork
from .gcd.method import Gcd
from .gcd.network import GcdNetwork
from .method import Classifier, Context, Method
from .settings import DiscoverSettings, MethodSettings, TidaSettings
from .tida.method import Tida
from .tida.network import Network


def build_method(backbone: Backbone, settings: MethodSettings, context: Context) -> Method:
    if isinstance(settings, DiscoverSettings):
        return Discover(backbone, settings, context)
    return Tida(backbone, settings, context) if isinstance(settings, TidaSettings) else Gcd(backbone, settings, context)


def build_classifier(
    backbone: Backbone, settings: MethodSettings, classes: int, known: Sequence[str], tree: Taxonomy | None
) -> Classifier:
    if isinstance(settings, TidaSettings):
        return Network(backbone, settings, classes)
    if isinstance(settings, DiscoverSettings):
        return DiscoverNetwork(backbone, settings, classes, known, tree)
    return GcdNetwork(backbone, settings, classes, known, tree)
