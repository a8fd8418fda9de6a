"""A metric that plays down how the rows of one category differ: within-class whitening (Hatch et al., 2006)."""

import torch
from torch import Tensor

from .graph import sums_by
from .tuning import Tuning


def metric_width(width: int, known: int) -> int:
    """Return how many directions the metric keeps. Stored models have this shape."""
    return min(width, max(96, 3 * known))


class Metric:
    """Neighbours mostly share a category, so their differences show that variation even where labels are few."""

    def __init__(self, features: Tensor, candidates: Tensor, labels: Tensor, tuning: Tuning) -> None:
        """The centre lies halfway to the known classes' own. A very common class would otherwise lie all around it."""
        given, self.known, self.centre = labels[labels >= 0], int(labels.max()) + 1, features.mean(dim=0)
        if self.known:
            means = sums_by(given, features[labels >= 0], self.known) / given.bincount()[:, None]
            self.centre = (self.centre + means.mean(dim=0)) / 2
        self.centred, self._tuning = features - self.centre, tuning
        self._total = self.centred.T @ self.centred
        columns = candidates[
            :, : min(tuning.neighbours // 2, 1 + len(features) // 25)
        ].T  # Few rows make small classes.
        differences = (self.centred[column].sub_(self.centred) for column in columns)
        self._local = sum(part.T @ part for part in differences) / (2 * len(columns))

    def projection(self, labels: Tensor) -> Tensor:
        """Return the (width, metric width) matrix that whitens the scatter within categories, widest axes kept."""
        rows, given, tuning = self.centred[labels >= 0], labels[labels >= 0], self._tuning
        rows -= (sums_by(given, rows, self.known) / given.bincount(minlength=self.known)[:, None])[given]
        variances, axes = torch.linalg.eigh((self._local + tuning.label_weight * rows.T @ rows).double())
        whiten = axes * (variances + tuning.shrinkage * variances.mean() + 1e-9).rsqrt()
        spread = torch.linalg.eigh(whiten.T @ self._total.double() @ whiten).eigenvectors
        projection: Tensor = whiten @ spread[:, -metric_width(len(axes), self.known) :]
        return projection.div(projection.norm(dim=0).mean()).float()
