"""The neighbour graph, which every later stage reads, and the bursts in it. Rows have unit length."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ...kernels.neighbours import cosines_with, nearest, search
from .tuning import Tuning

ROUNDING = 1e-6  # The cosine distance that float32 leaves between equal rows.
_CHANCE = 1e-4  # that two rows of one class are as close as a burst's frames


class Graph(NamedTuple):
    rows: Tensor  # (rows, width)
    neighbours: Tensor  # (rows, k), the nearest first
    cosines: Tensor  # (rows, k)
    sharpness: float  # The inverse temperature of `weights`.
    weights: Tensor  # (rows, k), which sum to 1 in each row
    labels: Tensor  # (rows,): the given classes, or -1
    label_density: Tensor  # (rows,): the share of labelled rows within two steps


def sums_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """Return the (count, ...) sums of the `values` of each group."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values)


def candidates_of(features: Tensor, tuning: Tuning) -> Tensor:
    """Return the (rows, 3k) indices of each row's nearest others, about the mean. A lone row is its own neighbour."""
    found = nearest(F.normalize(features - features.mean(dim=0)), 3 * tuning.neighbours, exact=False)
    return found if len(features) > 1 else found.new_zeros(1, 1)


def knn_graph(rows: Tensor, labels: Tensor, candidates: Tensor, tuning: Tuning) -> Graph:
    """Keep those of each row's `candidates` that are nearest in the metric of `rows`."""
    cosines, places = cosines_with(rows, rows, candidates).topk(min(tuning.neighbours, candidates.shape[1]))
    sharpness = 1 / (tuning.vote_temperature * max(1e-3, 1 - float(cosines.mean())))
    neighbours, weights = candidates.gather(1, places), (sharpness * cosines).softmax(dim=1)
    near = (labels >= 0)[neighbours].float().mean(dim=1)
    return Graph(rows, neighbours, cosines, sharpness, weights, labels, (near + near[neighbours].mean(dim=1)) / 2)


def components(neighbours: Tensor, linked: Tensor) -> Tensor:
    """Return each row's connected component, in the graph of those (rows, k) `neighbours` that are `linked`."""
    ends = linked.nonzero()[:, 0].cpu(), neighbours[linked].cpu()
    links = coo_array((np.ones(len(ends[0])), ends), shape=(len(neighbours),) * 2)
    return torch.from_numpy(connected_components(links, directed=False)[1]).to(neighbours)


def burst_scale(rows: Tensor, labels: Tensor, neighbours: Tensor, tuning: Tuning) -> tuple[float, float]:
    """Return the usual cosine distance within a class, and that within which two rows show one moment.

    In few dimensions, chance puts rows close together, so the second is smaller there.
    """
    local, order = rows - rows[neighbours[:, : tuning.neighbours // 2][:, -1]], labels.argsort(stable=True)
    paired = (labels[order[1:]] == labels[order[:-1]]) & (labels[order[1:]] >= 0)
    samples = [local, *[rows[order[1:][paired]] - rows[order[:-1][paired]]] * (int(paired.sum()) >= tuning.neighbours)]
    usual = max(float(differences.norm(dim=1).median()) ** 2 / 2 for differences in samples)
    scatter = (local.T @ local).double()
    dimensions = float(scatter.trace() ** 2 / scatter.square().sum().clamp_min(1e-300))
    return usual, max(ROUNDING, usual * min(tuning.burst, _CHANCE ** (2 / max(1, dimensions))))


def _bursts(rows: Tensor, labels: Tensor, neighbours: Tensor, tuning: Tuning) -> Tensor:
    """Number the chains of close rows. In a chain that is a class and no burst, each row gets a number of its own.

    It is a class if it spreads wider than a burst, or is long and like nothing else, or if the labels say so.
    """
    usual, radius = burst_scale(rows, labels, neighbours, tuning)
    chains = components(neighbours, 1 - cosines_with(rows, rows, neighbours) < radius)
    sizes, known, given = chains.bincount(), int(labels.max()) + 1, chains[labels >= 0]
    sums = sums_by(chains, rows, len(sizes))
    is_class = sizes - sums.double().norm(dim=1) ** 2 / sizes > (1.5 * radius + ROUNDING) * (sizes - 1)
    if (long := ~is_class & (sizes > tuning.longest_burst)).any():
        centres = F.normalize(sums)
        closest = search(centres[long], centres, min(2, len(centres)))[:, -1]
        is_class[long] = 1 - torch.linalg.vecdot(centres[long], centres[closest]) > usual
    is_class |= len(given.unique()) <= known < len(given) and len(sizes) <= tuning.neighbours * known
    return torch.where(is_class[chains], len(rows) + torch.arange(len(rows), device=rows.device), chains)


def representatives(features: Tensor, labels: Tensor, candidates: Tensor, tuning: Tuning) -> Tensor:
    """Return the row that stands for each row's burst: a labelled one if there is any. No label yields to another."""
    count, own = len(features), torch.arange(len(features), device=features.device)
    bursts = _bursts(F.normalize(features - features.mean(dim=0)), labels, candidates[:, : tuning.neighbours], tuning)
    theirs = labels.new_full((2 * count,), -1).scatter_reduce_(0, bursts, labels, "amax")[bursts]
    groups = (bursts * (count + 1) + torch.where(labels < 0, theirs, labels)).unique(return_inverse=True)[1]
    first = torch.zeros_like(own).scatter_reduce_(0, groups, own + count * (labels < 0), "amin", include_self=False)
    return first[groups] % count
