"""What a method from outside the package imports. docs/own_method.md shows how to write one."""

from .data.loading.augment.crops import Crops
from .data.loading.loader import Batch, Rows, Stream
from .data.randomness import SampleRng
from .kernels.collectives import Ranks
from .methods.backbones.building import Backbone
from .methods.method import Categories, Classifier, Context, Method, Outcome, Preparation
from .methods.settings import MethodSettings

__all__ = [
    "Backbone",
    "Batch",
    "Categories",
    "Classifier",
    "Context",
    "Crops",
    "Method",
    "MethodSettings",
    "Outcome",
    "Preparation",
    "Ranks",
    "Rows",
    "SampleRng",
    "Stream",
]
