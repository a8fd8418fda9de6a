"""A taxonomy as tensors. Values are (nodes, rows); loops run over depth, never over nodes or rows."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from ..data.taxonomy import Taxonomy


class Tree(nn.Module):
    parents: Tensor
    depths: Tensor
    paths: Tensor
    childless: Tensor
    known: Tensor  # the node of each known class

    def __init__(self, taxonomy: Taxonomy, known: Sequence[str]) -> None:
        super().__init__()
        nodes = np.arange(len(taxonomy.names))
        tables = {
            "parents": taxonomy.parents,
            "depths": taxonomy.depths,
            "paths": taxonomy.paths,
            "childless": ~np.isin(nodes, taxonomy.parents),
            "known": [taxonomy.index[name] for name in known],
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.internal = np.setdiff1d(nodes, self.known.numpy())  # the root first; some have only novel leaves
        bounds = np.searchsorted(taxonomy.depths, np.arange(taxonomy.depths[-1] + 2)).tolist()
        self._levels = [slice(start, stop) for start, stop in pairwise(bounds)]

    def down(self, values: Tensor) -> Tensor:
        """Each node's value plus those of its ancestors, the root's aside."""
        parts = values.split([level.stop - level.start for level in self._levels])
        sums = [torch.zeros_like(parts[0])]
        for (above, level), own in zip(pairwise(self._levels), parts[1:], strict=True):
            sums.append(own + sums[-1].index_select(0, self.parents[level] - above.start))
        return torch.cat(sums)

    def up(self, of_known: Tensor) -> Tensor:
        """For each node, the sum of the known leaves' values at or under it. It has no gradient."""
        sums = of_known.new_zeros(len(self.parents), of_known.shape[1]).index_copy_(0, self.known, of_known.detach())
        for level in reversed(self._levels[1:]):
            sums.index_add_(0, self.parents[level], sums[level].clone())
        return sums

    def among_siblings(self, scores: Tensor) -> Tensor:
        """Log-softmax over each node's children. The root gets 0."""
        parents, children = self.parents[1:], scores[1:]
        groups = parents[:, None].expand_as(children)
        highest = torch.zeros_like(scores).scatter_reduce_(0, groups, children.detach(), "amax", include_self=False)
        shifted = children - highest.index_select(0, parents)
        totals = torch.zeros_like(scores).index_add(0, parents, shifted.exp()).index_select(0, parents)
        return torch.cat([torch.zeros_like(scores[:1]), shifted - totals.log()])
