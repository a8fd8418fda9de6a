"""Answers in a taxonomy: the most specific confident node for an image, and a place for each new category."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.taxonomy import Taxonomy
from ..methods.method import TEMPERATURE
from ..methods.tree import Tree
from .rows import CONFIDENT


class Hierarchy:
    """`taxonomy` holds the known leaves and every internal node. Probabilities are (rows, nodes)."""

    def __init__(self, taxonomy: Taxonomy, known: Sequence[str], device: torch.device) -> None:
        self._taxonomy, self._known = taxonomy, len(known)
        self._tree = Tree(taxonomy, known).to(device)
        self._internal = torch.ones(len(taxonomy.names), dtype=torch.bool, device=device)
        self._internal[self._tree.known] = False

    def probabilities(self, scores: dict[str, Tensor]) -> Tensor:
        """The tree head's, or for a flat classifier its known classes' summed up the tree."""
        if "nodes" in scores:
            return scores["nodes"]
        return self._tree.up((scores["target"][:, : self._known] / TEMPERATURE).softmax(dim=1).T).T

    def deepest(self, probabilities: Tensor, novel: Tensor) -> Tensor:
        """Each row's deepest confident node. A row in a novel category is no known leaf, so it stops above."""
        allowed = (probabilities > CONFIDENT) & (self._internal | ~novel[:, None])
        return (allowed * self._tree.depths).argmax(dim=1)

    def near_leaf(self, probabilities: Tensor) -> Tensor:
        """The node whose own leaves hold the most probability."""
        tree = self._tree
        held = probabilities * (tree.childless & self._internal)  # nodes whose leaves are all novel
        return held.index_add_(1, tree.parents[tree.known], probabilities[:, tree.known]).argmax(dim=1)

    def place(self, totals: Tensor) -> list[str]:
        """Each novel category's parent, from the sums of its members' probabilities. An empty one gets the root."""
        means = totals / totals[:, :1].clamp_min(1e-9)
        return [self._taxonomy.names[node] for node in self.deepest(means, means.new_ones(len(means)).bool()).tolist()]
