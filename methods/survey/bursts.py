"""Bursts: images so nearly identical that together they are one piece of evidence."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ...kernels.neighbours import nearest
from .metric import sums_by

NEIGHBOURS = 5
LARGEST_SHARE = 0.2  # of the usual distance between two images of one class
CHANCE = 1e-4  # that two images of one class are so close, which in few dimensions takes a smaller share
FEWEST_PAIRS = 10
WIDEST = 1.5  # times the radius: the mean distance between the images of a burst
SAME = 1e-6  # the cosine distance that float32 leaves between copies


def burst_radius(rows: Tensor, labels: Tensor, neighbours: Tensor) -> float:
    """The cosine distance within which two of these unit rows show the same moment."""
    order = labels.argsort(stable=True)
    paired = (labels[order[1:]] == labels[order[:-1]]) & (labels[order[1:]] >= 0)
    choices = [rows - rows[neighbours[:, -1]]]
    if paired.sum() >= FEWEST_PAIRS:
        choices.append(rows[order[1:][paired]] - rows[order[:-1][paired]])
    usual = max(float(differences.square().sum(dim=1).median()) / 2 for differences in choices)
    scatter = (choices[0].T @ choices[0]).double()
    dimensions = float(scatter.trace() ** 2 / scatter.square().sum().clamp_min(1e-300))
    return max(SAME, usual * min(LARGEST_SHARE, CHANCE ** (2 / max(1, dimensions))))


def _bursts(rows: Tensor, labels: Tensor) -> np.ndarray:
    """A number for each row. A chain of close images that runs through a whole dense class is no burst."""
    neighbours, count = nearest(rows, NEIGHBOURS), len(rows)
    distances = torch.stack([(rows - rows[column]).square().sum(dim=1) / 2 for column in neighbours.T], dim=1)
    close = distances < (radius := burst_radius(rows, labels, neighbours))
    links = coo_array((np.ones(int(close.sum())), (close.nonzero()[:, 0], neighbours[close])), shape=(count, count))
    chains = torch.from_numpy(connected_components(links, directed=False)[1]).long()
    sizes = chains.bincount(minlength=count)[chains]
    scatter = (rows - sums_by(chains, rows, count)[chains] / sizes[:, None]).square().sum(dim=1, keepdim=True)
    wide = sums_by(chains, scatter, count)[chains, 0] > WIDEST * radius * (sizes - 1)
    numbers: Tensor = torch.where(wide, count + torch.arange(count), chains).unique(return_inverse=True)[1]
    return numbers.numpy()


def representatives(features: Tensor, labels: Tensor) -> Tensor:
    """For each image, the one that stands for its burst: a labelled one if there is any. No label yields to another."""
    rows, count = F.normalize(features - features.mean(dim=0)), len(features)
    if count < 2:
        return torch.arange(count)
    bursts, given = _bursts(rows, labels), labels.numpy()
    burst_labels = np.full(count, -1)
    np.maximum.at(burst_labels, bursts, given)
    keys = bursts * (count + 1) + np.where(given < 0, burst_labels[bursts], given)
    order = (given < 0).argsort(kind="stable")
    unique, first = np.unique(keys[order], return_index=True)
    return torch.from_numpy(order[first][unique.searchsorted(keys)])
