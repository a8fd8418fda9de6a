"""SimGCD's losses, over (2, rows, ...) tensors of both views. Equation numbers are Taxo-GCD's.

All can be differentiated twice, which the fused kernels cannot.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

STUDENT = 0.1  # temperature
TEACHER_START, TEACHER_END, TEACHER_WARMUP = 0.07, 0.04, 30 / 200


def teacher_temperature(progress: float) -> float:
    return TEACHER_START + (TEACHER_END - TEACHER_START) * min(1, progress / TEACHER_WARMUP)


def contrast(projections: Tensor, groups: Tensor, temperature: float) -> Tensor:
    """Pull together the other views with the same entry in `groups`, among all views but one's own.

    With a group for each image this is InfoNCE (Eq. 1), and with the labels it is SupCon (Eq. 2).
    """
    z, groups = projections.flatten(0, 1), groups.repeat(2)
    own = torch.eye(len(z), dtype=torch.bool, device=z.device)
    log_p = (z @ z.T / temperature).masked_fill(own, -1e9).log_softmax(dim=1)
    positive = (groups[:, None] == groups) & ~own
    return -(torch.where(positive, log_p, 0).sum(dim=1) / positive.sum(dim=1)).mean()


def distillation(cosines: Tensor, teacher: float) -> Tensor:
    """Each view learns the other's sharper prediction (the first term of Eq. 3)."""
    targets = (cosines.detach() / teacher).softmax(dim=2).flip(0)
    return -(targets * (cosines / STUDENT).log_softmax(dim=2)).sum(dim=2).mean()


def distillation_gradient(cosines: Tensor, teacher: float) -> Tensor:
    """The gradient of `distillation`, as a function of the teacher's cosines too.

    The teacher is not trained, but it does steer an inner step, so that step's exact derivative passes through it.
    """
    difference = (cosines / STUDENT).softmax(dim=2) - (cosines / teacher).softmax(dim=2).flip(0)
    return difference / (STUDENT * 2 * cosines.shape[1])


def entropy_gap(cosines: Tensor) -> Tensor:
    """log K less the entropy of the mean prediction (the second term of Eq. 3)."""
    mean = (cosines / STUDENT).softmax(dim=2).mean(dim=(0, 1))
    return math.log(len(mean)) + (mean * mean.log()).sum()


def classification(cosines: Tensor, labels: Tensor) -> Tensor:
    """Eq. 4."""
    return F.cross_entropy(cosines.flatten(0, 1) / STUDENT, labels.repeat(2))
