"""A metric that plays down how images of one category differ."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import nearest

NEIGHBOURS = 5
LABEL_WEIGHT = 3  # of a labelled image's offset from its class, against an image's from its neighbours
SHRINKAGE = 0.5  # of the mean variance


def sums_by(groups: Tensor, rows: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)


def widest_axis(offsets: Tensor) -> Tensor:
    """The direction in which these centred rows spread most, by power iteration."""
    axis = offsets[offsets.norm(dim=1).argmax()]
    for _ in range(10):
        axis = F.normalize(offsets.T @ (offsets @ axis), dim=0)
    return axis


class Metric:
    """Neighbours mostly share a category, so their differences show that variation even where labels are few."""

    def __init__(self, features: Tensor, width: int) -> None:
        self.centre = features.mean(dim=0)
        self.centred, self._width = features - self.centre, width
        self._total = self.centred.T @ self.centred
        neighbours = nearest(F.normalize(self.centred), NEIGHBOURS).T
        differences = (self.centred - self.centred[column] for column in neighbours)
        self._local = sum((part.T @ part for part in differences), torch.zeros(())) / max(1, 2 * len(neighbours))

    def projection(self, labels: Tensor) -> Tensor:
        """Whiten the scatter within categories, and keep the directions that then vary most."""
        rows, given = self.centred[labels >= 0], labels[labels >= 0]
        sizes = given.bincount(minlength=1)
        offsets = rows - sums_by(given, rows, len(sizes))[given] / sizes[given, None]
        variances, axes = torch.linalg.eigh((self._local + LABEL_WEIGHT * offsets.T @ offsets).double())
        whiten = axes * (variances + SHRINKAGE * variances.mean() + 1e-9).rsqrt()
        kept = torch.linalg.eigh(whiten.T @ self._total.double() @ whiten).eigenvectors[:, -self._width :]
        projection: Tensor = whiten @ kept
        return projection.div(projection.norm(dim=0).mean()).float()
