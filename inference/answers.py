"""From a model's scores to the rows of `assignments.csv`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..data.faults import Faults
from ..data.ids import Ids
from ..data.sources.tables import write_table
from ..data.taxonomy import Taxonomy
from ..methods.method import TEMPERATURE
from .hierarchy import CONFIDENT, Hierarchy
from .stored import Description


class Assignment(TypedDict):
    path: str
    category: str
    novel: bool
    confidence: float
    parent: str
    node: str
    unfamiliar: bool
    quality: str
    duplicate_of: str


class Answers(NamedTuple):
    """By image. A category of -1 marks one that has no answer."""

    category: np.ndarray
    confidence: np.ndarray
    node: np.ndarray
    unfamiliar: np.ndarray

    @classmethod
    def empty(cls, images: int) -> "Answers":
        return cls(np.full(images, -1, np.int32), *(np.zeros(images, kind) for kind in (np.float32, np.int32, bool)))

    def shared_by_copies(self, copy_of: Ids) -> "Answers":
        """A copy takes the answer of the one that is counted."""
        return Answers(*(np.where(copy_of < 0, column, column[copy_of]) for column in self))


class Answerer:
    def __init__(self, description: Description) -> None:
        self.tree, self.categories = Taxonomy(description.taxonomy), description.categories
        self.nodes, self.known = np.array([self.tree.index[name] for name in self.categories]), len(description.known)
        self._paths = torch.from_numpy(self.tree.paths[self.nodes])
        self._head = None
        if description.method.has_tree_head():
            trained = Taxonomy(description.tree or ())
            self._head = Hierarchy(trained, description.known, torch.device("cpu"))
            self._head_nodes = torch.tensor([self.tree.index[name] for name in trained.names])

    def __call__(self, scores: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The likeliest category, its probability, the deepest node that holds over a half, and whether none fits.

        That node is a tree head's own answer if there is one, and otherwise a node on the category's path.
        """
        probabilities = (scores["target"] / TEMPERATURE).softmax(dim=1)
        confidence, category = probabilities.max(dim=1)
        unfamiliar = scores.get("unfamiliar", category < 0)
        if self._head:
            deepest = self._head.deepest(scores["nodes"].cpu(), category.cpu() >= self.known)
            return category, confidence, self._head_nodes[deepest].to(category.device), unfamiliar
        paths = self._paths.to(category.device)
        held = torch.stack([(probabilities * (nodes == nodes[category, None])).sum(dim=1) for nodes in paths.T])
        return category, confidence, paths[category, ((held > CONFIDENT).sum(dim=0) - 1).clamp_min(0)], unfamiliar

    def assignments(self, paths: Sequence[str], answers: Answers, faults: Faults | None) -> Iterator[Assignment]:
        names, parents = self.tree.names, self.tree.parents
        faults = faults or Faults(np.full(len(paths), ""), np.full(len(paths), -1))
        for path, category, confidence, node, unfamiliar, quality, copy in zip(paths, *answers, *faults, strict=True):
            if category >= 0:
                yield Assignment(
                    path=path,
                    category=self.categories[category],
                    novel=bool(category >= self.known),
                    confidence=round(float(confidence), 4),
                    parent=names[parents[self.nodes[category]]],
                    node=names[node],
                    unfamiliar=bool(unfamiliar),
                    quality=str(quality),
                    duplicate_of=paths[copy] if copy >= 0 else "",
                )


def write_assignments(path: Path, assignments: Iterable[Assignment]) -> None:
    def text(value: object) -> str:
        return str(value).lower() if isinstance(value, bool) else str(value)

    write_table(path, list(Assignment.__annotations__), ([text(v) for v in row.values()] for row in assignments))
