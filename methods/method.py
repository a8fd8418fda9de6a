"""What the loop asks of a method, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ..data.augment.views import View
from ..data.loader import Batch, Pool, Stream
from ..data.manifest import Ids
from ..data.split import Pools
from ..errors import TaxoscopeError
from ..kernels.collectives import Ranks
from ..kernels.operators import Operators
from .backbones import Backbone

TEMPERATURE = 0.1  # turns a classifier's scores into probabilities
LEVELS = ("target", "coarse", "fine")
Weights = dict[str, Tensor]
Scan = Callable[[Ids, tuple[View, ...]], Iterator[tuple[Ids, Tensor]]]


class Guide(NamedTuple):
    """From a survey of frozen features."""

    ids: Ids
    targets: Tensor  # their probabilities of each category
    weights: Weights  # for the classifier to start from


class Context(NamedTuple):
    classes: int
    pools: Pools
    seed: int
    steps: int
    batch_size: int
    ranks: Ranks
    operators: Operators
    guide: Guide | None = None


class Outcome(NamedTuple):
    terms: Tensor  # weighted, so they sum to the loss; the mean over ranks is the global batch's
    features: Tensor  # of the global batch's unlabelled images, detached, to watch for collapse
    choices: Tensor  # the category that the model gives each of them


class Classifier(nn.Module, ABC):
    """The part of a method that is stored for prediction."""

    backbone: Backbone
    discovers = True  # False if no loss trains the categories, so that only the tree's answers mean anything
    adaptation_views: tuple[View, ...] = ()

    @abstractmethod
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Scores at each of its `LEVELS`, by name, and unit `features`. `target` is the level of the categories.

        A classifier with a tree head adds `nodes`: the probability of each node of its tree.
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


class Method(nn.Module, ABC):
    """Owns all learned state: a checkpoint is its `state_dict` and the optimiser's momentum."""

    final: Classifier  # what is evaluated and stored
    term_names: list[str]
    streams: dict[Pool, Stream]
    sweep_every: int = 0

    @abstractmethod
    def forward(self, batch: Batch) -> Outcome: ...

    def prepare(self, scan: Scan) -> None:
        """Look at the data before the first step of a run."""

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
