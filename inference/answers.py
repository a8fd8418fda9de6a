"""From a model's scores to the rows of `assignments.csv`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.faults import Faults
from ..data.ids import Ids
from ..data.taxonomy import Taxonomy
from ..methods.method import TEMPERATURE
from .hierarchy import Hierarchy
from .naming import is_unnamed
from .rows import CONFIDENT, Assignment, Overlay, row_id
from .stored import Description


class Answers(NamedTuple):
    """By image. A category of -1 marks one that has no answer."""

    category: np.ndarray
    confidence: np.ndarray
    node: np.ndarray
    unfamiliar: np.ndarray  # 1 or 0, or -1 if the model cannot tell

    @classmethod
    def empty(cls, images: int) -> "Answers":
        return cls(np.full(images, -1, np.int32), *(np.zeros(images, kind) for kind in (np.float32, np.int32, np.int8)))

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

        That node is a tree head's own answer if there is one, and otherwise a node on the category's path. Categories
        of the same name have been merged, and their probabilities add up.
        """
        probabilities = (scores["target"] / TEMPERATURE).softmax(dim=1)
        confidence, category = probabilities.max(dim=1)
        unfamiliar = scores["unfamiliar"].long() if "unfamiliar" in scores else torch.full_like(category, -1)
        if self._head:
            deepest = self._head.deepest(scores["nodes"].cpu(), category.cpu() >= self.known)
            return category, confidence, self._head_nodes[deepest].to(category.device), unfamiliar
        paths = self._paths.to(category.device)
        held = torch.stack([(probabilities * (nodes == nodes[category, None])).sum(dim=1) for nodes in paths.T])
        held[-1] = scores.get("confidence", held[-1])  # One or two probabilities cannot say that neither fits.
        return category, held[-1], paths[category, ((held > CONFIDENT).sum(dim=0) - 1).clamp_min(0)], unfamiliar

    def assignments(
        self, paths: Sequence[str], contents: Iterable[str], answers: Answers, faults: Faults, overlay: Overlay
    ) -> Iterator[Assignment]:
        """Yield a row for each image. What a person has said of a photo takes the place of the model's answer."""
        names, parents = self.tree.names, self.tree.parents
        for path, content, (category, confidence, node, unfamiliar), quality, copy in zip(
            paths, contents, zip(*answers, strict=True), *faults, strict=True
        ):
            name = self.categories[category]
            row = Assignment(
                path=path,
                category=name,
                novel=is_unnamed(name),
                confidence=round(float(confidence), 4),
                parent=names[parents[self.nodes[category]]],
                node=names[node],
                unfamiliar=None if unfamiliar < 0 else bool(unfamiliar),
                quality=str(quality),
                duplicate_of=paths[copy] if copy >= 0 else "",
                source="model",
                id="",
            )
            row.update(overlay.corrected(path, content, name))
            row["id"] = row_id(content, overlay.round, overlay.revisions.get(content, 0), row["category"])
            yield row
