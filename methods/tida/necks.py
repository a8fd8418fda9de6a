"""The MLP that a coarse or fine level reads the feature through."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.1  # of the running statistics


def mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width, momentum=MOMENTUM), nn.ReLU()),
        *(nn.Linear(width, 256, bias=False), nn.BatchNorm1d(256, momentum=MOMENTUM), nn.ReLU()),
        nn.Linear(256, width),
    )


def _normalise(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    """One call serves all passes, since each is given channels of its own."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    _, passes, width = x.shape
    means, variances = x.new_zeros(2, passes * width)  # a momentum of 1 leaves each pass's statistics here
    affine = norm.weight.repeat(passes), norm.bias.repeat(passes)
    normalised = F.batch_norm(x.flatten(1), means, variances, *affine, training=True, momentum=1.0, eps=norm.eps)
    for statistics in zip(means.split(width), variances.split(width), strict=True):
        torch._foreach_lerp_([norm.running_mean, norm.running_var], statistics, MOMENTUM)
    norm.num_batches_tracked.add_(passes)
    return normalised.view_as(x)


def pass_by_pass(neck: nn.Module, x: Tensor) -> Tensor:
    """What an `mlp` in training gives, and keeps, if called on each pass of `x` (rows, passes, width) in turn."""
    for layer in neck.children():
        x = _normalise(layer, x) if isinstance(layer, nn.BatchNorm1d) else layer(x)
    return x
