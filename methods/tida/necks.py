"""The MLP that a coarse or fine level reads the feature through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.batch_norm import batch_norm
from ...kernels.collectives import Ranks

MOMENTUM = 0.1  # of the running statistics


def mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width, momentum=MOMENTUM), nn.ReLU()),
        *(nn.Linear(width, 256, bias=False), nn.BatchNorm1d(256, momentum=MOMENTUM), nn.ReLU()),
        nn.Linear(256, width),
    )


def _normalise(norms: Sequence[Any], inputs: list[Tensor], ranks: Ranks, total: int) -> list[Tensor]:
    """One call serves all levels and passes, since each is given channels of its own."""
    x, passes = torch.cat(inputs, dim=1), inputs[0].shape[1]
    weight = torch.cat([norm.weight for norm in norms for _ in range(passes)])
    bias = torch.cat([norm.bias for norm in norms for _ in range(passes)])
    normalised, statistics = batch_norm(x.flatten(1), weight, bias, norms[0].eps, ranks, total)
    running = [norm.running_mean for norm in norms] + [norm.running_var for norm in norms]
    for of_a_pass in statistics.view(len(running), passes, -1).unbind(1):
        torch._foreach_lerp_(running, of_a_pass.unbind(), MOMENTUM)
    torch._foreach_add_([norm.num_batches_tracked for norm in norms], passes)
    return list(normalised.view_as(x).split(passes, dim=1))


def pass_by_pass(necks: Sequence[nn.Module], x: Tensor, ranks: Ranks, total: int) -> list[Tensor]:
    """Return what each `mlp` in training gives if it is called on each whole pass in turn, and keep its statistics.

    `x` is (rows, passes, width), and holds this rank's share of the `total` rows of a pass.
    """
    outputs = [x] * len(necks)
    for layers in zip(*(neck.children() for neck in necks), strict=True):
        if isinstance(layers[0], nn.BatchNorm1d):
            outputs = _normalise(layers, outputs, ranks, total)
        else:
            outputs = [layer(output) for layer, output in zip(layers, outputs, strict=True)]
    return outputs
