"""What the loop asks of a method, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, get_args

from torch import Tensor, nn

from ..data.ids import Ids
from ..data.loading.augment.views import View
from ..data.loading.loader import Batch, Pool, Stream
from ..data.split import Pools
from ..data.taxonomy import Taxonomy
from ..errors import TaxoscopeError
from ..kernels.collectives import Ranks
from ..kernels.operators import Operators
from .backbones.building import Backbone
from .clustering.model import Head, Memory
from .clustering.placement import Hierarchy
from .settings import MethodSettings

TEMPERATURE = 0.1  # turns a classifier's scores into probabilities
LEVELS = ("target", "coarse", "fine")
Weights = dict[str, Tensor]
Scan = Callable[[Ids, tuple[View, ...]], Iterator[tuple[Ids, Tensor]]]


class Guide(NamedTuple):
    """What a clustering of frozen features gives a method to start from."""

    ids: Ids
    ranked: Tensor  # (those images, alternatives): their likeliest categories
    chances: Tensor  # of those
    head: Head
    hierarchy: Hierarchy
    memory: Memory | None = None


class Categories(NamedTuple):
    classes: int  # how many, known and novel
    known: Sequence[str]  # the names of the first ones
    tree: Taxonomy | None = None  # if one was given: the known classes as leaves, and every internal node


class Context(NamedTuple):
    classes: int
    pools: Pools
    seed: int
    steps: int
    batch_size: int
    ranks: Ranks
    operators: Operators
    guide: Guide | None = None

    @property
    def categories(self) -> Categories:
        return Categories(self.classes, self.pools.known, self.pools.tree)


class Outcome(NamedTuple):
    terms: Tensor  # weighted, so they sum to the loss; the mean over ranks is the global batch's
    features: Tensor  # of this rank's unlabelled images, detached, to watch for collapse
    choices: Tensor  # the category that the model gives each of them
    metrics: Mapping[str, Tensor] = MappingProxyType({})  # single numbers to log, each as its mean over ranks


class Preparation(NamedTuple):
    """What `Method.prepare` costs, for a dry run's estimate."""

    images: int = 0  # that it scans, over all ranks
    cosines: int = 0  # between two features, over all ranks
    memory: int = 0  # bytes of features on each rank


class Classifier(nn.Module, ABC):
    """The part of a method that is stored for prediction."""

    discovers = True  # False if no loss trains the categories, so that only the tree's answers mean anything
    adaptation_views: tuple[View, ...] = ()

    def __init__(self, backbone: Backbone, settings: Any, categories: Categories) -> None:
        """A stored model is built again from these three, and is then given its weights."""
        super().__init__()
        self.backbone = backbone

    @abstractmethod
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Scores at each of its `LEVELS`, by name, and unit `features`. `target` is the level of the categories.

        A classifier with a tree head adds `nodes`: the probability of each node of its tree. One that can tell adds
        `unfamiliar`: whether each image fits no category.
        """

    def views_to_adapt(self) -> tuple[View, ...]:
        if not self.adaptation_views:
            raise TaxoscopeError("This run's method has no test-time adaptation. Leave out --adapt.")
        return self.adaptation_views

    def adapted(self, views: Tensor, weights: Weights | None) -> tuple[dict[str, Tensor], Weights]:
        """Adapt to a batch without its labels, from `weights` or the model's own, and score `views[0]`.

        The new weights are returned, and the model is left alone.
        """
        raise NotImplementedError

    def affinities(self) -> dict[str, Tensor]:
        """For each other level, the cosines of the target prototypes with its own."""
        return {}


_Classifier = Classifier  # within `Method`, that name is an attribute


class Method(nn.Module, ABC):
    """Owns all learned state: a checkpoint is its `state_dict` and the optimiser's momentum."""

    Settings: ClassVar[type[MethodSettings]] = MethodSettings
    Classifier: ClassVar[type[_Classifier]]  # of `final`
    needs_pretrained: ClassVar[bool] = False  # warn if the backbone has random weights
    can_collapse: ClassVar[bool] = True  # warn if all features become one, or categories stay empty

    final: _Classifier  # what is evaluated and stored
    term_names: list[str]
    streams: dict[Pool, Stream]
    sweep_every: int = 0
    sweep_views: int = 0  # of each unlabelled image in a sweep, for a dry run's estimate

    def __init__(self, backbone: Backbone, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings, self.context = settings, context
        self.pools = context.pools  # the images that its streams draw from

    def require_complete(self) -> None:
        name = type(self).__name__
        if missing := [part for part in ("final", "term_names", "streams") if not hasattr(self, part)]:
            raise TaxoscopeError(f"{name}.__init__ must set self.{missing[0]}. See docs/own_method.md.")
        if not self.streams or not self.streams.keys() <= set(get_args(Pool)):
            raise TaxoscopeError(f"The keys of {name}.streams must be 'labelled', 'unlabelled' or both.")
        backbone = self.final.backbone
        if backbone.tail and any(weight.requires_grad for weight in backbone.network.parameters()):
            raise TaxoscopeError(f"{name} unfreezes the backbone's trunk. Set model.train_blocks=all instead.")
        if self.settings.cached_views() and not backbone.tail and self.settings.trains_backbone():
            raise TaxoscopeError(
                "method.cache_views needs a frozen trunk. Set model.train_blocks to a number, or method.cache_views=0."
            )

    @abstractmethod
    def forward(self, batch: Batch) -> Outcome: ...

    def prepare(self, scan: Scan) -> None:
        """Look at the data before the first step of a run."""

    def preparation(self) -> Preparation | None:
        """Say what `prepare` costs. Without an answer, a dry run carries it out in full."""
        return None

    def rate_share(self, parameter: str) -> float:
        """The share of the learning rate that the named parameter gets."""
        return 1.0

    def unit_rows(self) -> list[nn.Parameter]:
        """Parameters whose rows the engine puts back on the unit sphere after every update."""
        return []

    def after_step(self, step: int) -> None:
        """Work after the update of `step`, counted from 0."""

    def sweep(self, scan: Scan) -> None:
        """Work over the whole data, every `sweep_every` steps. `scan` yields this rank's share of some ids."""

    def after_training(self, scan: Scan) -> None:
        """Work after the last checkpoint and before the final scoring. A run that is stopped here does it again."""
