"""What a report is about."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...data.shards import Shards
from ...data.split import Split
from ...methods.method import Guide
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
    round: int
    shards: Shards
    split: Split
    description: Description
    assigned: Assigned
    results: Mapping[str, Any]
    tallies: Mapping[str, np.ndarray]
    doubts: Sequence[Doubt]
    guide: Guide | None  # from the survey of a run of `discover`
    commands: Sequence[str]  # to review such a run, and to run its next round
