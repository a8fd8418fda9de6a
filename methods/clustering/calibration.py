"""Confidence that means something: a logistic model, which is corrected by how the user's labels fare when hidden."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .counting import Stage
from .graph import Graph, burst_scale, sums_by
from .model import TERMS, Memory, knn_distance
from .tuning import Tuning

FOLDS = 3
FEWEST_HIDDEN = 10  # labels, of which a percentage is worth giving
_SURE = 4.0
_HALF_ROUNDING = 1e-3  # The cosine distance that float16 may put between a row and itself.


class HeldOut(NamedTuple):
    """What became of labelled rows when their labels were hidden."""

    rows: Tensor
    right: Tensor  # whether the label came back
    odds: Tensor  # The log-odds that the row belongs where it was put.
    categories: Tensor  # that they were put in
    of_label: Tensor  # The label's share of the probability that the other categories got.


class Doubts(NamedTuple):
    rows: Tensor  # whose labels are doubted
    suggestions: Tensor  # their likelier categories
    chances: Tensor  # that the suggestion is right, and not the label


def memory_bank(graph: Graph, stage: Stage, count: int, tuning: Tuning) -> Memory:
    """Return the memory of a clustering into `count` categories, with the usual weights."""
    rows, labels, own = graph.rows, graph.labels, stage.mixture.assignments
    sizes = own.bincount(minlength=count).clamp_min(1)
    # A row is left out of its own centre, or a small category would seem tight.
    apart = 1 - torch.linalg.vecdot(rows, F.normalize(stage.mixture.sums[own].sub_(rows)))
    agreeing = ((own[graph.neighbours] == own[:, None]) * graph.weights).sum(dim=1)
    spreads = (sums_by(own, apart, count) / sizes).clamp_min(_HALF_ROUNDING)
    distances, weights = (
        knn_distance(graph.cosines - _HALF_ROUNDING, spreads[own[graph.neighbours[:, 0]]]),
        tuning.confidence,
    )
    limit = distances.quantile(1 - tuning.unfamiliar, interpolation="higher")
    return Memory(
        rows.half(),
        own,
        labels >= 0,
        rows.new_tensor(graph.sharpness),
        rows.new_tensor(max(_HALF_ROUNDING, burst_scale(rows, labels, graph.neighbours, tuning)[1])),
        limit.clamp_min(1.5 * distances.median()),  # Where all rows are alike, none is unfamiliar.
        spreads,
        rows.new_tensor([weights.get(name, 0) for name in TERMS]),
        weights["near_miss"] * stage.near_misses,
        weights["constant"] + weights["cohesion"] * sums_by(own, agreeing, count) / sizes,
    )


def folds(labels: Tensor) -> list[Tensor]:
    """Return the rows whose labels are hidden together: a share of each class's, and never its only one."""
    labelled = (labels >= 0).nonzero()[:, 0]
    testable = labelled[labels[labelled].bincount()[labels[labelled]] > 1]
    testable = testable[labels[testable].argsort(stable=True)]
    return [testable[fold::FOLDS] for fold in range(min(FOLDS, len(testable)))]


def self_check(held_out: HeldOut) -> float | None:
    """Return the percentage of the hidden labels that came back, if they are enough."""
    return 100 * int(held_out.right.sum()) / len(held_out.right) if len(held_out.right) >= FEWEST_HIDDEN else None


def calibrated(memory: Memory, held_out: HeldOut, tuning: Tuning) -> tuple[Memory, HeldOut]:
    """Lower the log-odds as far as the hidden labels call for, by Platt's scaling with a prior and wrong labels.

    They are never raised, since people label the clear photos, and a hidden label shows no new class that was missed.
    """
    grid = torch.cartesian_prod(*[torch.linspace(0, 6, 25, device=held_out.odds.device)] * 2)
    drops = grid[grid[:, 1] - grid[:, 0] < _SURE]  # at log-odds of 0, and of `_SURE`
    shifts, slopes = -drops[:, 0], 1 - (drops[:, 1] - drops[:, 0]) / _SURE
    lowered = (shift + slope * held_out.odds for shift, slope in zip(shifts, slopes, strict=True))
    backs = ((1 - tuning.label_noise) * odds.sigmoid() for odds in lowered)
    likelihoods = torch.stack([torch.where(held_out.right, back, 1 - back).log().sum() for back in backs])
    best = (likelihoods - tuning.inertia * drops.square().sum(dim=1) / 2).argmax()
    shift, slope = shifts[best], slopes[best]
    memory = memory._replace(
        weights=slope * memory.weights,
        row_odds=slope * memory.row_odds,
        category_odds=shift + slope * memory.category_odds,
    )
    return memory, held_out._replace(odds=shift + slope * held_out.odds)


def doubtful_labels(held_out: HeldOut, labels: Tensor, tuning: Tuning) -> Doubts:
    """By Bayes' rule, either the label is a slip and the row belongs where it was put, or the model is wrong.

    The share of slips is estimated too, by EM. The model's probabilities for distant classes are too small to trust.
    """
    sure, other = held_out.odds.sigmoid(), held_out.categories != labels[held_out.rows]
    mistaken, noise = (1 - sure) * held_out.of_label**0.1, tuning.label_noise
    for _ in range(20):
        slips = other * noise / (noise + (1 - noise) * mistaken)
        noise = (float(slips.sum()) + 1) / (len(slips) + 1 / tuning.label_noise)
    doubted = (chances := slips * sure) > tuning.doubted
    return Doubts(held_out.rows[doubted], held_out.categories[doubted], chances[doubted])
