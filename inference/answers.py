"""From a model's scores to the rows of `assignments.csv`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..data.tables import write_table
from ..data.taxonomy import Taxonomy
from ..methods.method import TEMPERATURE
from .hierarchy import CONFIDENT
from .stored import Description


class Assignment(TypedDict):
    path: str
    category: str
    novel: bool
    confidence: float
    parent: str
    node: str


class Answers(NamedTuple):
    """By image. A category of -1 marks one that has no answer."""

    category: np.ndarray
    confidence: np.ndarray
    node: np.ndarray

    @classmethod
    def empty(cls, images: int) -> "Answers":
        return cls(np.full(images, -1, np.int32), np.zeros(images, np.float32), np.zeros(images, np.int32))


class Answerer:
    def __init__(self, description: Description) -> None:
        self.tree, self.categories = Taxonomy(description.taxonomy), description.categories
        self.nodes, self.known = np.array([self.tree.index[name] for name in self.categories]), len(description.known)
        self._paths = torch.from_numpy(self.tree.paths[self.nodes])

    def __call__(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The likeliest category, its probability, and the deepest node on its path that holds over a half."""
        probabilities, paths = (scores / TEMPERATURE).softmax(dim=1), self._paths.to(scores.device)
        confidence, category = probabilities.max(dim=1)
        held = torch.stack([(probabilities * (nodes == nodes[category, None])).sum(dim=1) for nodes in paths.T])
        return category, confidence, paths[category, ((held > CONFIDENT).sum(dim=0) - 1).clamp_min(0)]

    def assignments(self, paths: Iterable[str], answers: Answers) -> Iterator[Assignment]:
        names, parents = self.tree.names, self.tree.parents
        for path, category, confidence, node in zip(paths, *answers, strict=True):
            if category >= 0:
                yield Assignment(
                    path=path,
                    category=self.categories[category],
                    novel=bool(category >= self.known),
                    confidence=round(float(confidence), 4),
                    parent=names[parents[self.nodes[category]]],
                    node=names[node],
                )


def write_assignments(path: Path, assignments: Iterable[Assignment]) -> None:
    def text(value: object) -> str:
        return str(value).lower() if isinstance(value, bool) else str(value)

    write_table(path, list(Assignment.__annotations__), ([text(v) for v in row.values()] for row in assignments))
