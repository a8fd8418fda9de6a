"""Deep-RTC's classifier over a taxonomy (Wu et al., 2020). Equation numbers are Taxo-GCD's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tree import Tree

SCALE = 10  # of the unit feature that the head reads, whatever length the backbone's features have
_CELLS = {"cpu": 2**22, "cuda": 2**27}  # nodes times rows of one chunk: larger tensors cost a CPU more for each cell


class TreeHead(nn.Module):
    def __init__(self, tree: Tree, width: int, conditional: bool) -> None:
        super().__init__()
        self.tree, self.conditional = tree, conditional
        self.weight = nn.Parameter(torch.zeros(len(tree.parents), width))
        self.bias = nn.Parameter(torch.zeros(len(tree.parents)))

    def forward(self, features: Tensor) -> Tensor:
        """Every node's own score, (nodes, rows), from unit features."""
        return torch.addmm(self.bias[:, None], self.weight, SCALE * features.T)

    def probabilities(self, scores: Tensor) -> Tensor:
        """That an image is at or under each node."""
        if self.conditional:
            return self.tree.down(self.tree.among_siblings(scores)).exp()
        return self.tree.up(self.tree.down(scores)[self.tree.known].softmax(dim=0))

    def node_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of the choices on the way to the true leaf (Eq. 6)."""
        tree, leaves = self.tree, self.tree.known[labels]
        if not self.conditional:
            return F.cross_entropy(tree.down(scores)[tree.known].T, labels)
        along = tree.down(tree.among_siblings(scores)).gather(0, leaves[None])[0]
        return -(along / tree.depths[leaves]).mean()

    def cut_loss(self, scores: Tensor, labels: Tensor, stops: Tensor) -> Tensor:
        """Cross-entropy of inherited scores (Eq. 5) over each row's own cut (Eq. 7).

        A cut is where walks down from the root end: at a leaf, or at a node marked in `stops`.
        """
        tree = self.tree
        marks = stops.to(torch.int8)
        cut = (tree.down(marks) == marks) & (stops | tree.childless[:, None])
        inherited, paths = tree.down(scores), tree.paths[tree.known[labels]].T
        target = paths.gather(0, cut.gather(0, paths).to(torch.int8).argmax(dim=0, keepdim=True))
        return (inherited.masked_fill(~cut, -torch.inf).logsumexp(dim=0) - inherited.gather(0, target)[0]).mean()

    def losses(self, features: Tensor, labels: Tensor, stops: Tensor | None) -> dict[str, Tensor]:
        """The `node` loss and, given `stops`, the `cut` loss, a chunk of rows at a time."""
        size, parts = max(1, _CELLS[features.device.type] // len(self.weight)), []
        for rows in (slice(start, start + size) for start in range(0, len(labels), size)):
            scores, own = self(features[rows]), labels[rows]
            cut = [] if stops is None else [self.cut_loss(scores, own, stops[:, rows].contiguous())]
            parts.append(torch.stack([self.node_loss(scores, own), *cut]) * (len(own) / len(labels)))
        return dict(zip(("node", "cut"), torch.stack(parts).sum(dim=0), strict=False))
