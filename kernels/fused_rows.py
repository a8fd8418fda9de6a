"""`torch_forms.sinkhorn` and `soft_cross_entropy` as operators: both sweep the segments of rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .collectives import ALONE, Ranks
from .runtime import BLOCK, Field, launch, strided

WARP, MAX_SEGMENTS = 32, 16  # as in csrc/common.cuh
_LONG_ROW = 1024  # columns, past which a whole block shares one segment


def _segments(sizes: Sequence[int]) -> list[int]:
    return [len(sizes), *accumulate(sizes, initial=0), *[0] * (MAX_SEGMENTS - len(sizes))]


def _teams(tasks: int, sizes: Sequence[int]) -> tuple[int, int]:
    """The threads that share a task, and the blocks that all tasks need."""
    team = BLOCK if max(sizes) > _LONG_ROW else WARP
    return team, -(-tasks * team // BLOCK)


def _check(sizes: Sequence[int], first: Tensor, *others: Tensor) -> None:
    """The kernels trust their shapes, so a mistake here would be a stray read."""
    torch._check(0 < len(sizes) <= MAX_SEGMENTS and min(sizes) > 0, lambda: f"give 1 to {MAX_SEGMENTS} positive sizes")
    torch._check(first.shape[-1] == sum(sizes), lambda: "shapes disagree with sizes")
    torch._check(all(other.device == first.device for other in others), lambda: "the inputs are on different devices")


def _assignments(
    scores: Tensor, log_prior: Tensor, sizes: Sequence[int], epsilon: float, iterations: int, *_: int
) -> Tensor:
    _check(sizes, scores, log_prior)
    torch._check(
        scores.dim() == 3 and log_prior.shape == scores.shape[::2], lambda: "the prior is not (views, columns)"
    )
    torch._check(iterations > 0, lambda: "give at least one iteration")
    return scores.new_empty(scores.shape, dtype=torch.float32)


def _join(shifts: Tensor, before: Tensor | None, ranks: Ranks) -> Tensor:
    """Turn the column shifts that suit this rank's rows alone into those for all rows, in place, and return a copy.

    The shifts of the iteration `before` are near enough to the new ones to keep the sum over ranks in range.
    """
    reference = -ranks.max(-shifts) if before is None else before
    joined = reference - ranks.sum((reference - shifts).exp_()).log_()
    shifts.copy_(joined)
    return joined


@torch.library.custom_op("taxoscope::sinkhorn", mutates_args=())
def sinkhorn_operator(
    scores: Tensor, log_prior: Tensor, sizes: Sequence[int], epsilon: float, iterations: int, rank: int, ranks: int
) -> Tensor:
    out = _assignments(scores, log_prior, sizes, epsilon, iterations)
    views, rows, width = scores.shape
    row_shifts, column_shifts = out.new_empty(views, len(sizes), rows), out.new_empty(views, width)
    team, blocks = _teams(views * rows * len(sizes), sizes)
    fields: list[Field] = [*strided(scores), *strided(log_prior), *_segments(sizes), views, rows, team, 1 / epsilon]
    fields += [row_shifts.data_ptr(), column_shifts.data_ptr()]
    joined = None
    for iteration in range(iterations):
        turn = [*fields, iteration == 0, out.data_ptr() if iteration == iterations - 1 else 0]
        launch("sinkhorn_columns", out.device, views * -(-width // WARP), turn)
        if ranks > 1:
            joined = _join(column_shifts, joined, Ranks(rank, ranks))
        launch("sinkhorn_rows", out.device, blocks, turn)
    return out


def _losses(
    logits: Tensor, targets: Tensor, temperatures: Tensor, sizes: Sequence[int], starts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    _check(sizes, logits, targets, temperatures)
    rows = logits.shape[0]
    torch._check(logits.dim() == targets.dim() == 2 and targets.shape[0] == rows, lambda: "give one target a row")
    torch._check(temperatures.shape == (rows,), lambda: "give one temperature a row")
    for start, size in zip(starts, sizes, strict=True):
        torch._check(0 <= start <= targets.shape[1] - size, lambda: "a segment lies outside the targets")
    losses = logits.new_empty(rows, len(sizes), dtype=torch.float32)
    return losses, losses.new_empty(rows, len(sizes), 3)


def _cross_entropy(
    name: str,
    inputs: tuple[Tensor, ...],
    sizes: Sequence[int],
    starts: Sequence[int],
    saved: Tensor,
    upstream: Tensor,
    out: Tensor,
) -> None:
    team, blocks = _teams(len(out) * len(sizes), sizes)
    fields = [field for tensor in inputs for field in strided(tensor)]
    fields += [*_segments(sizes), *starts, *[0] * (MAX_SEGMENTS - len(starts)), len(out), team]
    launch(name, out.device, blocks, [*fields, saved.data_ptr(), *strided(upstream), out.data_ptr()])


@torch.library.custom_op("taxoscope::soft_cross_entropy", mutates_args=())
def cross_entropy_operator(
    logits: Tensor, targets: Tensor, temperatures: Tensor, sizes: Sequence[int], starts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    losses, saved = _losses(logits, targets, temperatures, sizes, starts)
    _cross_entropy("cross_entropy", (logits, targets, temperatures), sizes, starts, saved, losses, losses)
    return losses, saved


@torch.library.custom_op("taxoscope::soft_cross_entropy_backward", mutates_args=())
def cross_entropy_backward(
    upstream: Tensor,
    logits: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    saved: Tensor,
    sizes: Sequence[int],
    starts: Sequence[int],
) -> Tensor:
    gradient = saved.new_empty(logits.shape)
    _cross_entropy("cross_entropy_backward", (logits, targets, temperatures), sizes, starts, saved, upstream, gradient)
    return gradient


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.layout = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return cross_entropy_backward(upstream, *ctx.saved_tensors, *ctx.layout), None, None, None, None


sinkhorn_operator.register_fake(_assignments)
cross_entropy_operator.register_fake(_losses)
cross_entropy_operator.register_autograd(_differentiate, setup_context=_remember)
cross_entropy_backward.register_fake(lambda upstream, logits, *_: logits.new_empty(logits.shape, dtype=torch.float32))


def sinkhorn(
    scores: Tensor, log_prior: Tensor, sizes: Sequence[int], epsilon: float, iterations: int, ranks: Ranks = ALONE
) -> Tensor:
    inputs = scores.detach(), log_prior.detach()
    assigned: Tensor = sinkhorn_operator(*inputs, sizes, epsilon, iterations, ranks.index, ranks.count)
    return assigned


def soft_cross_entropy(
    logits: Tensor, targets: Tensor, temperatures: Tensor, sizes: Sequence[int], starts: Sequence[int]
) -> Tensor:
    losses: Tensor = cross_entropy_operator(logits, targets.detach(), temperatures.detach(), sizes, starts)[0]
    return losses
