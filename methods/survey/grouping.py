"""Which images make each category: the mixture's common ones, with the rare ones carved out of them."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import nearest
from .ample import by_lack_of_labels, is_ample
from .counting import fit_mixture
from .distinctness import Pruning, first_above
from .head import metric_width
from .memory import NEIGHBOURS
from .metric import Metric, sums_by
from .mixture import Mixtures, smoothed, temperature
from .novelty import novelty
from .ranges import estimate_of
from .rare import MOST_ROWS, Candidates, carve, find_candidates, without_refuted
from .steadying import steadied

UNSCALED = -0.5  # the least log-odds of a category, when no label sets the scale


class Grouping(NamedTuple):
    """The known classes come first, and then the new categories from the largest down."""

    metric: Metric
    projection: Tensor
    rows: Tensor  # the features in that metric
    neighbours: Tensor  # of each row, the nearest first
    choices: Tensor
    prototypes: Tensor
    power: float  # of the sizes, in the prior
    pieces: Tensor  # a finer grouping, which was made in another way
    estimate: dict[str, Any]
    strays: list[int]  # known classes that were given no unlabelled image, since they are typical of no category
    steadied: bool  # whether the choices are an earlier round's, corrected


class _Draft(NamedTuple):
    choices: Tensor
    classes: int
    power: float
    strays: list[int]
    pieces: Tensor
    estimate: dict[str, Any]
    settled: bool = False  # more rounds of the mixture would forget where labels are lacking


def _nearest_group(rows: Tensor, seen: Tensor, groups: Tensor) -> Tensor:
    """The groups of the `seen` rows, extended to all."""
    centres = F.normalize(sums_by(groups, rows[seen], int(groups.max()) + 1))
    return (rows @ centres.T).argmax(dim=1).index_put_((seen,), groups)


def _without_labels(rows: Tensor, labels: Tensor, told: int | None, seed: int) -> _Draft:
    seen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:MOST_ROWS].sort().values
    path = list(Pruning(rows[seen], labels[seen], 0, temperature(rows, labels)).path())
    fine, usual, broad = (first_above(path, UNSCALED + shift) for shift in (-1.5, 0, 1.5))
    choices, count = _nearest_group(rows, seen, usual.choices), len(usual.odds)
    deviation = max(1, (len(fine.odds) - len(broad.odds)) / 3)
    estimate = estimate_of(count, {count: 1.0}, 0, deviation, least=1, none=0)
    if told and told != count:
        start = max(told, min(len(rows), 2 * told))
        choices = next(m for m in Mixtures(rows, labels, 0).path(start, told, seed) if len(m.sums) == told).choices
    return _Draft(choices, told or count, 0.5, [], _nearest_group(rows, seen, fine.choices), estimate)


def _with(groups: list[Tensor], choices: Tensor, classes: int) -> Tensor:
    choices = choices.clone()
    for number, members in enumerate(groups, classes):
        choices[members] = number
    return choices


def _estimate(
    rows: Tensor, choices: Tensor, known: int, curve: dict[int, float], doubted: int, odds: float
) -> dict[str, Any]:
    """Where some categories are rare, or they overlap, others go unfound, and the more so the more of them are new."""
    sizes = choices.bincount().clamp_min(1).float()
    count, tail = len(sizes), float((sizes.log().std(correction=0) - 0.25).relu())
    overlap = float((choices[nearest(rows, 5)] != choices[:, None]).float().mean().nan_to_num())
    missed = (0.33 * tail + 0.9 * overlap) * (count - known + 3)
    shift = count - max(curve, key=lambda number: curve[number]) if odds > 0 else 0
    shifted = {number + shift: p for number, p in curve.items()}
    deviation = 0.3 + missed + 0.3 * math.sqrt(doubted)
    return estimate_of(count, shifted, missed, deviation, known, none=1 / (1 + math.exp(min(odds, 30))))


def _with_labels(rows: Tensor, plain: Tensor, labels: Tensor, known: int, told: int | None, seed: int) -> _Draft:
    """`plain` are the rows in a metric that was learned without the labels."""
    mixture, curve, strays = fit_mixture(rows, labels, known, None, seed)
    common, choices = len(mixture.sums), mixture.choices
    candidates: Candidates = find_candidates(plain, labels, known, choices, seed)
    pieces = _nearest_group(plain, candidates.rows, candidates.stage.choices)
    odds, rare = novelty(plain, labels, known, candidates, common > known), carve(choices, known, candidates)
    if odds > 0 and (told or common) > known and not strays and is_ample(rows, labels, known, mixture):
        choices = by_lack_of_labels(rows, labels, known, common, told, seed)
        choices = choices if told else _with(rare, choices, int(choices.max()) + 1).unique(return_inverse=True)[1]
        estimate = _estimate(rows, mixture.choices if told else choices, known, curve, len(rare), odds)
        return _Draft(choices, told or estimate["classes"], 0.0, [], pieces, estimate, settled=True)
    if odds > 0:
        choices = _with(rare, choices, common)
        sampled = 2 * len(candidates.rows) < len(rows)  # and so too thin to refute what all the rows show
        choices = (
            choices.unique(return_inverse=True)[1]
            if sampled
            else without_refuted(plain, labels, known, choices, candidates.rows)
        )
    else:
        rare, choices = (
            [],
            torch.where(choices < known, choices, (rows @ F.normalize(mixture.sums[:known]).T).argmax(1)),
        )
    estimate = _estimate(rows, choices, known, curve, len(rare), odds)
    if not told or told == estimate["classes"]:
        return _Draft(choices, estimate["classes"], mixture.power, strays, pieces, estimate)
    rare = rare[: max(0, told - common)]
    rest = _with(rare, torch.zeros_like(labels), 1) == 0
    if told - len(rare) > known + (labels[rest] < 0).sum():
        rare, rest = [], torch.ones_like(rest)
    mixture, _, strays = fit_mixture(rows[rest], labels[rest], known, told - len(rare), seed, curve)
    choices = _with(rare, labels.masked_scatter(rest, mixture.choices), told - len(rare))
    return _Draft(choices, told, mixture.power, strays, pieces, estimate)


def _counted(estimate: dict[str, Any], classes: int) -> dict[str, Any]:
    low, high = estimate["range"]
    return estimate | {"classes": classes, "range": [min(low, classes), max(high, classes)]}


def group(features: Tensor, labels: Tensor, known: int, told: int | None, seed: int, before: Tensor | None) -> Grouping:
    metric = Metric(features, metric_width(features.shape[1], known))
    projection = metric.projection(labels)
    rows = F.normalize(metric.centred @ projection)
    if known:
        plain = F.normalize(metric.centred @ metric.projection(torch.full_like(labels, -1)))
        draft = _with_labels(rows, plain, labels, known, told, seed)
    else:
        draft = _without_labels(rows, labels, told, seed)
    neighbours = nearest(rows, NEIGHBOURS)
    if draft.settled:
        choices, sums = draft.choices, sums_by(draft.choices, rows, draft.classes)
    else:
        choices, sums = smoothed(
            rows, neighbours, labels, known, draft.choices, draft.classes, draft.power, draft.strays
        )
    steady = False
    if before is not None:
        amended = steadied(rows, neighbours, labels, known, before, choices)
        if steady := told in (None, len(amended.unique())):
            choices = amended
            sums = sums_by(choices, rows, int(choices.max()) + 1)
    sizes = choices.bincount(minlength=len(sums))
    new = known + sizes[known:].argsort(descending=True, stable=True)
    order = torch.cat([torch.arange(known), new[sizes[new] > 0] if steady or not told else new])
    choices = torch.zeros_like(sizes).index_put_((order,), torch.arange(len(order)))[choices]
    estimate = draft.estimate if told else _counted(draft.estimate, len(order))
    prototypes = F.normalize(sums[order])
    return Grouping(
        metric,
        projection,
        rows,
        neighbours,
        choices,
        prototypes,
        draft.power,
        draft.pieces,
        estimate,
        draft.strays,
        steady,
    )
