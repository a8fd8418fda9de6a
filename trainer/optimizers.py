"""The update rules. Each works on flat groups of weights, or on the part of them that ZeRO leaves to a rank."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.collectives import Ranks
from ..records.config import TrainSettings
from .checkpoints.format import MOMENTUM, VARIANCE

# What each keeps for every weight: the prefix in a checkpoint, and the key in the optimiser's `state`.
SLOTS = {
    "sgd": {MOMENTUM: "momentum_buffer"},
    "adamw": {MOMENTUM: "exp_avg", VARIANCE: "exp_avg_sq"},
    "lars": {MOMENTUM: "momentum_buffer"},
}
BETA_2 = 0.999  # of AdamW
TRUST = 0.001  # of LARS


class Lars(torch.optim.Optimizer):
    """SGD in which each matrix's gradient, weight decay included, is first scaled to `TRUST` of the matrix's norm.

    Biases and other vectors are not scaled, nor is a matrix for which either norm is zero. A group is one flat
    tensor, and its option `matrices` lists their slices of it. `sharers` are the ranks that hold the rest of them.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, sharers: Ranks) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})
        self._sharers = sharers

    def _scale(self, update: Tensor, weights: Tensor, matrices: list[slice]) -> None:
        here = [place for place, span in enumerate(matrices) if span.stop > span.start]
        parts = [[flat[matrices[place]] for place in here] for flat in (weights, update)]
        squares = weights.new_zeros(2, len(matrices))
        if here:
            norms = torch.stack(torch._foreach_norm(parts[0] + parts[1]))
            squares[:, here[0] : here[-1] + 1] = norms.view(2, -1).square()
        norms = self._sharers.sum(squares).sqrt()
        factors = torch.where((norms > 0).all(dim=0), TRUST * norms[0] / norms[1], 1).unbind()
        if here:
            torch._foreach_mul_(parts[1], [factors[place] for place in here])

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for options in self.param_groups:
            (weights,) = options["params"]
            update = weights.grad.add_(weights, alpha=options["weight_decay"])
            if options["matrices"]:
                self._scale(update, weights, options["matrices"])
            momentum = self.state[weights]["momentum_buffer"].mul_(options["momentum"]).add_(update)
            weights.sub_(momentum, alpha=options["lr"])


def make_optimizer(train: TrainSettings, groups: list[dict[str, Any]], sharers: Ranks) -> torch.optim.Optimizer:
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=train.lr, betas=(train.momentum, BETA_2), fused=True)
    if train.optimizer == "lars":
        return Lars(groups, train.lr, train.momentum, sharers)
    return torch.optim.SGD(groups, lr=train.lr, momentum=train.momentum, fused=True)
