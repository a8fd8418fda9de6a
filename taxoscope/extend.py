"""What a method from outside the package imports. docs/own_method.md shows how to write one."""

from .data.loading.augment.crops import Crops
from .data.loading.loader import Batch, Rows, Stream
from .data.randomness import SampleRng
from .kernels.collectives import Ranks
from .methods.assignment import sinkhorn
from .methods.backbones.building import Backbone
from .methods.gcd.losses import classification, distillation, entropy_gap, info_nce, supcon, teacher_temperature
from .methods.method import Categories, Classifier, Context, Method, Outcome, Preparation, Scan
from .methods.prototypes import initialise_prototypes
from .methods.settings import CacheSettings, MethodSettings

__all__ = [
    "Backbone",
    "Batch",
    "CacheSettings",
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
    "Scan",
    "Stream",
    "classification",
    "distillation",
    "entropy_gap",
    "info_nce",
    "initialise_prototypes",
    "sinkhorn",
    "supcon",
    "teacher_temperature",
]
