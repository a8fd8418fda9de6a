"""Which form of the heads' operators a run uses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import torch_forms


class Operators(NamedTuple):
    name: str
    reason: str
    affinity: Callable[[Tensor, Tensor, Sequence[int], bool], Tensor] = torch_forms.affinity
    sinkhorn: Callable[[Tensor, Tensor, Sequence[int], float, int], Tensor] = torch_forms.sinkhorn
    soft_cross_entropy: Callable[[Tensor, Tensor, Tensor, Sequence[int], Sequence[int]], Tensor] = (
        torch_forms.soft_cross_entropy
    )


TORCH = Operators("torch", "the fused kernels need a CUDA device")


def choose(device: torch.device) -> Operators:
    return TORCH
