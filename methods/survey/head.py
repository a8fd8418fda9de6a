"""What a survey finds out about the categories, as the tensors that a classifier answers with."""

from typing import NamedTuple

import torch
from torch import Tensor


class Head(NamedTuple):
    centre: Tensor  # (width,): the mean feature
    projection: Tensor  # (width, metric width): into the metric
    prototypes: Tensor  # (categories, metric width)
    sharpness: Tensor  # turns cosines with the prototypes into logits
    log_prior: Tensor
    centroids: Tensor  # of the categories, then the groups, then two subgroups of each category; 0 if unused
    ancestry: Tensor  # (categories, nodes): that a category lies under each node of the given tree


def flattened(logits: Tensor, cosines: Tensor, reach: Tensor) -> Tensor:
    """For a model without a memory: an image far from every prototype keeps its category, with less confidence."""
    distance = 1 - cosines.amax(dim=1, keepdim=True)
    return logits * (reach / torch.maximum(distance, reach)) ** 3


def metric_width(width: int, known: int) -> int:
    return min(width, max(96, 3 * known))


def group_count(classes: int) -> int:
    return min(classes, max(2, round(classes / 4)))
