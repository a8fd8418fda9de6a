"""SimGCD's losses, over (2, rows, ...) tensors of both views. Equation numbers are Taxo-GCD's.

Each takes one rank's rows, and the mean of its results over the ranks is the loss of the global batch. All can be
differentiated twice, which the fused kernels cannot.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.collectives import Ranks

STUDENT = 0.1  # temperature
TEACHER_START, TEACHER_END, TEACHER_WARMUP = 0.07, 0.04, 30 / 200


def teacher_temperature(progress: float) -> float:
    """Return SimGCD's temperature for the teacher, when the share `progress` of the steps is done."""
    return TEACHER_START + (TEACHER_END - TEACHER_START) * min(1, progress / TEACHER_WARMUP)


def _sum_weight(ranks: Ranks, total: int) -> float:
    """Return the factor that turns a rank's sum over two views of its rows into its part of the global mean."""
    return ranks.count / (2 * total)


def gather_columns(projections: Tensor, ranks: Ranks, totals: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the projections of the global batch, and the places of this rank's rows among them.

    This rank's rows are its share of each stream in turn, and `totals` has each stream's rows in the global batch.
    """
    numbers = torch.arange(sum(totals), device=projections.device).split(list(totals))
    places = [stream[ranks.share(len(stream))] for stream in numbers]
    own = projections.transpose(0, 1).split([len(stream) for stream in places])
    columns = [ranks.gather(rows, total).transpose(0, 1) for rows, total in zip(own, totals, strict=True)]
    return torch.cat(columns, dim=1), torch.cat(places)


def contrast(
    projections: Tensor, columns: Tensor, places: Tensor, groups: Tensor, temperature: float, ranks: Ranks
) -> Tensor:
    """Pull together the other views with the same entry in `groups`, among all views but one's own.

    `columns` are the projections of the global batch, and `groups` has an entry for each. This rank's `projections`
    stand at `places` among them, and only those are scored, as in OpenCLIP's local loss. With a group for each image
    this is InfoNCE (Eq. 1), and with the labels it is SupCon (Eq. 2).
    """
    total, groups = columns.shape[1], groups.repeat(2)
    own = torch.cat([places, places + total])[:, None]
    logits = (projections.flatten(0, 1) / temperature) @ columns.flatten(0, 1).T
    log_p = logits.scatter_(1, own, -1e9).log_softmax(dim=1)
    positive = (groups[own] == groups).scatter_(1, own, False)
    return -(torch.where(positive, log_p, 0).sum(dim=1) / positive.sum(dim=1)).sum() * _sum_weight(ranks, total)


def info_nce(projections: Tensor, temperature: float, ranks: Ranks, totals: Sequence[int]) -> Tensor:
    """Return the contrastive loss of unit `projections`, whose rows are those of streams of `totals` rows (Eq. 1)."""
    columns, places = gather_columns(projections, ranks, totals)
    return contrast(projections, columns, places, torch.arange(sum(totals), device=places.device), temperature, ranks)


def supcon(projections: Tensor, labels: Tensor, temperature: float, ranks: Ranks, total: int) -> Tensor:
    """Return the supervised contrastive loss of the labelled stream's unit `projections` (Eq. 2)."""
    columns, places = gather_columns(projections, ranks, [total])
    return contrast(projections, columns, places, ranks.gather(labels, total), temperature, ranks)


def distillation(
    cosines: Tensor, temperature: float, ranks: Ranks, total: int, teacher_cosines: Tensor | None = None
) -> Tensor:
    """Each view learns the other's prediction at the teacher's `temperature` (the first term of Eq. 3).

    The teacher is the student itself, unless `teacher_cosines` come from another network.
    """
    targets = ((cosines if teacher_cosines is None else teacher_cosines).detach() / temperature).softmax(dim=2).flip(0)
    return -(targets * (cosines / STUDENT).log_softmax(dim=2)).sum() * _sum_weight(ranks, total)


def distillation_gradient(cosines: Tensor, teacher: float, ranks: Ranks, total: int) -> Tensor:
    """Return the gradient of `distillation`, as a function of the teacher's cosines too.

    The teacher is not trained, but it does steer an inner step, so that step's exact derivative passes through it.
    """
    difference = (cosines / STUDENT).softmax(dim=2) - (cosines / teacher).softmax(dim=2).flip(0)
    return difference * (_sum_weight(ranks, total) / STUDENT)


def entropy_gap(cosines: Tensor, ranks: Ranks, total: int) -> Tensor:
    """Return log K less the entropy of the mean prediction (the second term of Eq. 3)."""
    mean = ranks.sum((cosines / STUDENT).softmax(dim=2).sum(dim=(0, 1))) / (2 * total)
    return math.log(len(mean)) + (mean * mean.log()).sum()


def classification(cosines: Tensor, labels: Tensor, ranks: Ranks, total: int) -> Tensor:
    """Return the labelled images' cross-entropy (Eq. 4)."""
    summed = F.cross_entropy(cosines.flatten(0, 1) / STUDENT, labels.repeat(2), reduction="sum")
    return summed * _sum_weight(ranks, total)
