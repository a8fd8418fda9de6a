"""Which form of the heads' operators a run uses."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..console import warn
from . import torch_forms


class Operators(NamedTuple):
    name: str
    reason: str
    affinity: Callable[[Tensor, Tensor, Sequence[int], bool], Tensor] = torch_forms.affinity
    sinkhorn: Callable[..., Tensor] = torch_forms.sinkhorn
    soft_cross_entropy: Callable[[Tensor, Tensor, Tensor, Sequence[int], Sequence[int]], Tensor] = (
        torch_forms.soft_cross_entropy
    )


TORCH = Operators("torch", "the fused kernels need a CUDA device")


def fused() -> Operators:
    from . import fused_affinity, fused_rows

    reason = "compiled by NVRTC, and checked against the torch forms"
    return Operators("fused", reason, fused_affinity.affinity, fused_rows.sinkhorn, fused_rows.soft_cross_entropy)


def _exercise(operators: Operators, device: torch.device, sizes: list[int]) -> list[Tensor]:
    """Every result and gradient of a small step."""
    generator = torch.Generator().manual_seed(0)
    features, prototypes, prior = (
        torch.randn(shape, generator=generator).to(device).requires_grad_()
        for shape in ((len(sizes), 10, 37), (sum(sizes), 37), (2, sum(sizes)))
    )
    logits = operators.affinity(features, prototypes, sizes, True)
    assigned = operators.sinkhorn(logits[:, : sum(sizes)].unflatten(0, (2, 5)), prior.detach(), sizes, 0.05, 3)
    temperatures = torch.linspace(0.1, 1, 10, device=device)
    losses = operators.soft_cross_entropy(
        logits, assigned.flatten(0, 1), temperatures, [*sizes, sizes[0]], [0, sizes[0], 0]
    )
    return [logits, assigned, losses, *torch.autograd.grad(losses.sum(), [features, prototypes])]


def checked(device: torch.device) -> Operators:
    """The fused forms, if they build, run and agree with the torch forms on `device`."""
    try:
        for sizes in ([7, 45], [3, 1030]):  # short and long rows take different paths
            pairs = zip(_exercise(fused(), device, sizes), _exercise(TORCH, device, sizes), strict=True)
            if not all((got - expected).abs().max() <= 1e-2 * expected.abs().max() for got, expected in pairs):
                raise RuntimeError("they disagree with the torch forms")
    except (OSError, RuntimeError) as error:
        reason = f"the fused kernels cannot be used: {error}"
        warn(f"{reason}. The torch forms take their place.")
        return TORCH._replace(reason=reason)
    return fused()


@cache
def choose(device: torch.device) -> Operators:
    if device.type != "cuda":
        return TORCH
    if os.environ.get("TAXOSCOPE_KERNELS") == "torch":
        return TORCH._replace(reason="TAXOSCOPE_KERNELS=torch is set")
    return checked(device)
