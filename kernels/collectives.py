"""All that a method sees of other ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """Sums, means and gathers can be differentiated any number of times.

    Gradients are those of the sum of all ranks' losses. The engine divides by the number of ranks,
    so the objective is the mean of what the ranks return.
    """

    index: int = 0
    count: int = 1

    def share(self, total: int) -> slice:
        """Return this rank's slice of `total` rows. The first `total % count` ranks have one row more than the rest."""
        each, spare = divmod(total, self.count)
        start = self.index * each + min(self.index, spare)
        return slice(start, start + each + (self.index < spare))

    def sum(self, x: Tensor) -> Tensor:
        return x if self.count == 1 else _Sum.apply(x)

    def mean(self, x: Tensor) -> Tensor:
        return x if self.count == 1 else self.sum(x) / self.count

    def max(self, x: Tensor) -> Tensor:
        """Return the largest of the ranks' values at each place. It has no gradient."""
        return x.detach() if self.count == 1 else _reduced(x.detach(), dist.ReduceOp.MAX)

    def gather(self, x: Tensor, total: int) -> Tensor:
        """Return all `total` rows in rank order, from each rank's `share` of them."""
        return x if self.count == 1 else _Gather.apply(x, total, self)


def _reduced(x: Tensor, operation: Any) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, operation)
    return x


def _padded(x: Tensor, rows: int) -> Tensor:
    return (x if len(x) == rows else F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))).contiguous()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _reduced(x, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, total: int, ranks: Ranks) -> Tensor:
        ctx.ranks, (each, spare) = ranks, divmod(total, ranks.count)
        whole = x.new_empty(ranks.count * (each + bool(spare)), *x.shape[1:])
        parts = whole.unflatten(0, (ranks.count, each + bool(spare)))
        dist.all_gather(list(parts), _padded(x, parts.shape[1]))
        if not spare:
            return whole
        return torch.cat([parts[:spare].flatten(0, 1), parts[spare:, :each].flatten(0, 1)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _ReduceScatter.apply(gradient, ctx.ranks), None, None


class _ReduceScatter(torch.autograd.Function):
    """Sums over the ranks, each of which receives only its own share of the rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.total, ctx.ranks = len(x), ranks
        shares = x.contiguous().tensor_split(ranks.count)
        own = torch.empty_like(shares[0])
        dist.reduce_scatter(own, [_padded(share, len(own)) for share in shares])
        return own[: len(shares[ranks.index])]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Gather.apply(gradient, ctx.total, ctx.ranks), None


ALONE = Ranks()
