"""All that a method sees of other ranks."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """Every operation can be differentiated any number of times.

    Gradients are those of the sum of all ranks' losses. The engine divides by the number of ranks,
    so the objective is the mean of what the ranks return.
    """

    index: int = 0
    count: int = 1

    def sum(self, x: Tensor) -> Tensor:
        return x if self.count == 1 else _Sum.apply(x)

    def mean(self, x: Tensor) -> Tensor:
        return x if self.count == 1 else self.sum(x) / self.count

    def gather(self, x: Tensor, total: int) -> Tensor:
        """All ranks' rows in rank order. The first `total % count` ranks bring one row more than the rest."""
        return x if self.count == 1 else _Gather.apply(x, total, self)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, total: int, ranks: Ranks) -> Tensor:
        each, spare = divmod(total, ranks.count)
        ctx.start, ctx.rows = ranks.index * each + min(ranks.index, spare), len(x)
        padded = x.new_zeros(each + bool(spare), *x.shape[1:])
        padded[: len(x)] = x
        parts = x.new_empty(ranks.count, *padded.shape)
        dist.all_gather(list(parts), padded)
        return torch.cat([parts[:spare].flatten(0, 1), parts[spare:, :each].flatten(0, 1)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient).narrow(0, ctx.start, ctx.rows), None, None
