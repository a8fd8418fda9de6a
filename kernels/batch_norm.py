"""Batch normalisation of rows that are divided among the ranks. Torch's `SyncBatchNorm` refuses CPU tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .collectives import Ranks


class _Synchronised(torch.autograd.Function):
    """Each direction takes one all-reduce, of two numbers a channel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, ranks: Ranks, total: int) -> Any:
        # The moments are in float64, or a variance would be lost beside the square of a large mean.
        moments = torch.stack(torch.var_mean(x, dim=0, correction=0)[::-1]).double()
        moments[1].addcmul_(moments[0], moments[0])
        moments = ranks.sum(moments.mul_(len(x) / total))
        moments[1].addcmul_(moments[0], moments[0], value=-1).clamp_min_(0)
        mean, variance = moments = moments.to(x.dtype)
        statistics = torch.stack([mean, variance * (total / (total - 1))])
        ctx.eps, ctx.ranks, ctx.total = eps, ranks, total
        ctx.save_for_backward(x, weight, moments)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps), statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, weight, (mean, variance) = ctx.saved_tensors
        standard = F.batch_norm(x, mean, variance, eps=ctx.eps)
        own = torch.stack([torch.linalg.vecdot(upstream, standard, dim=0), upstream.sum(dim=0)])
        slope, offset = ctx.ranks.sum(own) / ctx.total
        to_x = (upstream - torch.addcmul(offset, standard, slope)).mul_(weight * (variance + ctx.eps).rsqrt())
        return to_x, *own, None, None, None


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, ranks: Ranks, total: int) -> tuple[Tensor, Tensor]:
    """Normalise this rank's (rows, channels) by the statistics of all ranks' `total` rows.

    Also return those statistics as (2, channels): the means, and the unbiased variances that a running average takes.
    """
    if ranks.count > 1:
        return _Synchronised.apply(x, weight, bias, eps, ranks, total)  # type: ignore[no-any-return]
    means, variances = statistics = x.new_zeros(2, x.shape[1])  # a momentum of 1 leaves the batch's own here
    return F.batch_norm(x, means, variances, weight, bias, training=True, momentum=1.0, eps=eps), statistics
