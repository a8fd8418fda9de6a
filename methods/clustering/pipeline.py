"""The whole procedure, which `discover`, `classes=auto` and `CategoryDiscovery` share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...console import progress
from ...kernels.neighbours import EXACT_UP_TO
from .calibration import FOLDS, Doubts, HeldOut, calibrated, doubtful_labels, folds, memory_bank, self_check
from .counting import Stage, at_labels_scale, choose_categories, count_estimate
from .graph import candidates_of, knn_graph, representatives
from .metric import Metric
from .model import Head, Memory, predictions
from .tuning import TUNING, Tuning

_RANKED = 8  # categories that are kept for each row


class Clustering(NamedTuple):
    """All tensors are on the CPU. The known classes come first, and then the new categories from the largest down."""

    head: Head
    memory: Memory
    counted: Tensor  # The rows that the memory holds: all but the further frames of a burst.
    ranked: Tensor  # (rows, alternatives): the likeliest categories. A labelled row has its label first.
    chances: Tensor  # of those
    unfamiliar: Tensor  # (rows,)
    doubts: Doubts
    estimate: dict[str, Any]  # of the number of categories, even if that was given
    hidden_label_accuracy: float | None  # a percentage


class Fit(NamedTuple):
    head: Head
    memory: Memory
    stage: Stage
    nearest: Tensor  # (rows, 1 + k): each row itself, and then its neighbours


def fit(metric: Metric, candidates: Tensor, labels: Tensor, n_clusters: int | None, tuning: Tuning) -> Fit:
    """Return a model for these `labels`. If the rows cannot fill `n_clusters`, the last categories are empty."""
    projection = metric.projection(labels)
    graph = knn_graph(F.normalize(metric.centred @ projection), labels, candidates, tuning)
    mixture = (stage := choose_categories(graph, metric.known, n_clusters, tuning)).mixture
    empty = (count := n_clusters or len(mixture.sizes)) - len(mixture.sizes)
    prototypes = F.pad(F.normalize(mixture.sums), (0, 0, 0, empty))
    sharpness, log_prior = projection.new_tensor(mixture.sharpness), F.pad(mixture.log_prior, (0, empty), value=-30)
    nearest = torch.column_stack([torch.arange(len(labels), device=labels.device), graph.neighbours])
    head = Head(metric.centre, projection, prototypes, sharpness, log_prior)
    return Fit(head, memory_bank(graph, stage, count, tuning), stage, nearest)


def _held_out(trial: Fit, metric: Metric, hidden: Tensor, labels: Tensor, final: Tensor) -> HeldOut:
    """Return what a `trial` without the `hidden` rows' labels makes of them, in terms of the `final` categories."""
    head, memory, _, nearest = trial
    width = int(final.max()) + 1
    pairs, shared = (memory.categories * width + final).unique(return_counts=True)
    heirs = final.new_zeros(len(head.prototypes))
    heirs = heirs.scatter_reduce_(0, pairs // width, shared * width + pairs % width, "amax") % width
    parts, done = [], 0
    for logits, _, odds, _ in predictions(head, memory, metric.centred[hidden] + head.centre, nearest[hidden]):
        chosen, own = logits.argmax(dim=1), labels[hidden[done : (done := done + len(odds))]]
        of_label = logits.scatter(1, chosen[:, None], -1e4).softmax(dim=1).gather(1, own[:, None])[:, 0]
        parts.append((chosen == own, odds, torch.where(chosen < metric.known, chosen, heirs[chosen]), of_label))
    return HeldOut(hidden, *map(torch.cat, zip(*parts, strict=True)))


def cluster(features: Tensor, labels: Tensor, n_clusters: int | None = None, tuning: Tuning = TUNING) -> Clustering:
    """Sort (rows, width) `features`, which lie on a sphere, on their device. Nothing here is random.

    `labels` number the known classes from 0, and are -1 for an unlabelled row.
    """
    given, known, candidates = labels.to(features.device), int(labels.max()) + 1, candidates_of(features, tuning)
    counted, places = representatives(features, given, candidates, tuning).unique(return_inverse=True)
    if n_clusters and n_clusters > known + (given[counted] < 0).sum():
        counted = places = torch.arange(len(features), device=features.device)
    if len(counted) < len(features):
        candidates = candidates_of(features[counted], tuning)
    metric = Metric(features[counted], candidates, labels := given[counted], tuning)

    with progress("Clustering", (1 + FOLDS) * (len(features) > EXACT_UP_TO)) as show:
        free = fit(metric, candidates, labels, None, tuning)
        if (scaled := at_labels_scale(free.memory.rows, free.memory.categories, known, tuning)) != tuning:
            free = fit(metric, candidates, labels, None, tuning := scaled)
        head, memory, _, nearest = fit(metric, candidates, labels, n_clusters, tuning) if n_clusters else free
        trials = [HeldOut(labels[:0], labels[:0] > 0, memory.row_odds[:0], labels[:0], memory.row_odds[:0])]
        for hidden in folds(labels):
            show(len(trials), "")
            trial = fit(metric, candidates, labels.index_fill(0, hidden, -1), n_clusters, tuning)
            trials.append(_held_out(trial, metric, hidden, labels, memory.categories))
    memory, held_out = calibrated(memory, HeldOut(*map(torch.cat, zip(*trials, strict=True))), tuning)
    rows, suggestions, certainties = doubtful_labels(held_out, labels, tuning)

    # Where a search is approximate anyway, the graph's neighbours save a second one.
    shape, done, labelled = (len(features), min(_RANKED, len(head.prototypes))), 0, given >= 0
    chances, ranked, unfamiliar = features.new_empty(shape), given.new_empty(shape), torch.empty_like(labelled)
    neighbours = nearest[places] if len(counted) > EXACT_UP_TO else None
    for logits, strange, _, confidence in predictions(head, memory, features, neighbours):
        own = slice(done, done := done + len(strange))
        chances[own], ranked[own] = logits.softmax(dim=1).topk(shape[1])
        chances[own, 0], unfamiliar[own] = confidence, strange
    ranked[labelled], chances[labelled] = given[labelled, None], 0
    chances[:, 0].masked_fill_(labelled, 1)
    return Clustering(
        Head(*(part.cpu() for part in head)),
        Memory(*(part.cpu() for part in memory)),
        counted.cpu(),
        ranked.cpu(),
        chances.cpu(),
        (unfamiliar & ~labelled).cpu(),
        Doubts(counted[rows].cpu(), suggestions.cpu(), certainties.cpu()),
        count_estimate(free.stage, known, free.nearest[:, 1:], tuning),
        self_check(held_out),
    )
