"""Features from any model, put on the sphere that the clustering expects."""

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from ..data.ids import Ids

Rows = NDArray[np.floating]
MOST_COLUMNS = 768  # the metric's time grows with their cube
FEW_COLUMNS = 32
_FITTED = 2**14  # rows, which are enough to set the scale. All rows are clustered.


def _length_matters(rows: Rows, labels: Ids) -> bool:
    """Not if the rows are all about as long, or if their lengths vary half as much within a class as over all."""
    lengths = np.linalg.norm(rows, axis=1)
    classes = [lengths[labels == label] for label in np.unique(labels[labels >= 0])]
    if not classes:  # then only few dimensions speak for it
        return rows.shape[1] < FEW_COLUMNS and bool(lengths.var() > 1e-6 * lengths.mean() ** 2)
    within = sum(len(own) * own.var() for own in classes) / max(1, sum(len(own) - 1 for own in classes))
    spread = np.square(rows - rows.mean(axis=0)).sum(axis=1).mean()
    return bool(lengths.var() > max(2 * within, 1e-6 * spread))


class Sphere:
    """The clustering compares directions, which suits a network's features: their length says little.

    Other features, above all in few dimensions, can have two categories in one direction. Those are wrapped onto a
    sphere of one more dimension, by inverse stereographic projection, which keeps rows apart and round clusters round.
    """

    def __init__(self, rows: Rows, labels: Ids) -> None:
        self._largest = float(max(rows.max(), -rows.min()))  # so that no square overflows
        some = slice(None, None, len(rows) // _FITTED + 1)
        rows, labels = rows[some], labels[some]
        scaled = rows.astype(np.float64) / self._largest
        self._middle = scaled.mean(axis=0)
        lengths = np.linalg.norm(scaled - self._middle, axis=1)
        self._radius = float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
        self._wrapped = _length_matters(scaled, labels)
        # The clustering centres too, but in float32, which would blur rows that lie close together far from the origin.
        points = self._points(rows)
        self._centre = points.mean(axis=0)
        points -= self._centre
        self._spread = float(np.linalg.norm(points, axis=1).mean()) or 1.0
        self._axes = None
        if points.shape[1] > MOST_COLUMNS:
            kept = min(MOST_COLUMNS, len(points))
            self._axes = randomized_svd(points, kept, n_iter=2, random_state=0)[2].T

    def _points(self, rows: Rows) -> Rows:
        points: Rows = rows.astype(np.float64) / self._largest
        if self._wrapped:
            points = (points - self._middle) / self._radius
            height = 2 / (1 + np.square(points).sum(axis=1, keepdims=True))
            return np.hstack([points * height, 1 - height])
        points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-300)
        return points

    def __call__(self, rows: Rows) -> Tensor:
        chunks = (rows[start : start + _FITTED] for start in range(0, len(rows), _FITTED))
        points = ((self._points(chunk) - self._centre) / self._spread for chunk in chunks)
        return torch.cat([torch.from_numpy(own if self._axes is None else own @ self._axes).float() for own in points])
