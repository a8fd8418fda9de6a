"""The heads' operators in plain torch: the CPU path, and the reference for the fused forms.

Levels of different sizes lie side by side in one tensor, the target level first. `sizes` gives
their widths. Inputs may be bfloat16; the arithmetic and the results are float32 or wider.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .collectives import ALONE, Ranks


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def affinity(features: Tensor, prototypes: Tensor, sizes: Sequence[int], aligned: bool) -> Tensor:
    """Cosines of features (levels, rows, d) with prototypes (sum(sizes), d), as (rows, sum(sizes)).

    With `aligned`, every level after the first adds `sizes[0]` columns: its cosines carried to the
    target level through the prototypes' own cosines (TIDA's Eq. 3).
    """
    z = F.normalize(_wide(features), dim=-1).unbind()
    levels = F.normalize(_wide(prototypes), dim=-1).split(list(sizes))
    columns = [rows @ level.T for rows, level in zip(z, levels, strict=True)]
    if aligned:  # multi_dot picks the order by shape, so a large prototype-by-prototype matrix never exists
        columns += [
            torch.linalg.multi_dot([rows, level.T, level, levels[0].T])
            for rows, level in zip(z[1:], levels[1:], strict=True)
        ]
    return torch.cat(columns, dim=1)


def sinkhorn(
    scores: Tensor, log_prior: Tensor, sizes: Sequence[int], epsilon: float, iterations: int, ranks: Ranks = ALONE
) -> Tensor:
    """Assign (views, rows, sum(sizes)) scores to prototypes, each view and level on its own.

    Every row of a level sums to 1, and the columns' totals over all ranks' rows approach the prior,
    (views, sum(sizes)), which need not be normalised. Only those totals cross between ranks, as in SwAV.

    The plan is kept as logarithms, so any finite scores stay finite. A column's total cannot underflow: it starts at 1
    or more, and scaling the rows leaves it at least its share of the prior.
    """
    plan = _wide(scores.detach()) / epsilon
    plan -= ranks.max(plan.amax(dim=1, keepdim=True))
    for _ in range(iterations):
        plan += log_prior[:, None] - ranks.sum(plan.exp().sum(dim=1, keepdim=True)).log()
        plan = torch.cat([level.log_softmax(dim=2) for level in plan.split(list(sizes), dim=2)], dim=2)
    return plan.exp_()


def soft_cross_entropy(
    logits: Tensor, targets: Tensor, temperatures: Tensor, sizes: Sequence[int], starts: Sequence[int]
) -> Tensor:
    """Cross-entropy of softmax(logits / temperature) for each row and segment, as (rows, len(sizes)).

    Segment i has `sizes[i]` columns of `logits`, and is scored against the columns of `targets` from
    `starts[i]`, so that segments can share a target. Only `logits` has a gradient.
    """
    losses = []
    for segment, size, start in zip(logits.split(list(sizes), 1), sizes, starts, strict=True):
        log_p = (_wide(segment) / _wide(temperatures.detach())[:, None]).log_softmax(dim=1)
        losses.append(-torch.linalg.vecdot(targets.detach().narrow(1, start, size).to(log_p.dtype), log_p))
    return torch.stack(losses, dim=1)
