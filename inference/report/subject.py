"""What a report is about."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.shards import Shards
from ...data.split import Split
from ..assigning import Assigned
from ..stored import Description


class Doubt(NamedTuple):
    image: int
    label: int
    suggestion: int
    confidence: float


class Subject(NamedTuple):
    title: str
    recipe: str
    shards: Shards
    split: Split
    description: Description
    assigned: Assigned
    results: Mapping[str, Any]
    tallies: Mapping[str, np.ndarray]
    # The rest are known of a run of `discover`.
    round: int = 1
    doubts: Sequence[Doubt] = ()
    mixed: np.ndarray | None = None  # whether each category may be two kinds
    placed: Mapping[str, float] = {}  # the chance that a new category's parent in a given tree is right
    suggestions: Mapping[str, Sequence[tuple[str, str, float]]] = {}  # names for a category, with parents and scores
    paths: Sequence[str] = ()  # where the photos are now
    commands: Sequence[str] = ()  # to review the run, and to start its next round
