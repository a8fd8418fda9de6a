"""How many categories there are: from many small pieces, merge the least distinct until all the rest are classes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.kmeans import disjoint_joins
from ...kernels.neighbours import nearest
from .graph import Graph, components, knn_graph, sums_by
from .mixture import Mixture, fit_mixture, halves, m_step
from .tuning import Tuning

FINAL_ROUNDS = 10
_SCALE_CLASSES, _SCALE_ROWS = 40, 3000  # So many known classes and rows are enough to show the scale.


class Stage(NamedTuple):
    mixture: Mixture
    terms: dict[str, Tensor]  # of each new category's distinctness
    odds: Tensor  # (new categories,): the log-odds that each is a class of its own
    rivals: Tensor  # (new categories,): the category that is most like each
    near_misses: Tensor  # (rows,): the chance of being a class, of the likeliest merged category that the row was in


def weighted(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weight * terms[name] for name, weight in weights.items()]).sum(dim=0)


def distinctness(graph: Graph, known: int, mixture: Mixture) -> tuple[dict[str, Tensor], Tensor]:
    """Return the terms that tell a class from a part of its rival, and the rivals. The known classes set the scale."""
    own, sums, sizes = mixture[:3]
    around, labelled, usual = own[graph.neighbours], graph.labels >= 0, slice(known or None)

    def total(values: Tensor) -> Tensor:
        return sums_by(own, values.float(), len(sizes))

    # These are mean cosines between two different rows. A small category's leans towards that of the known classes.
    within = ((sums.square().sum(dim=1) - sizes) / (sizes * (sizes - 1))).masked_fill(sizes < 2, torch.nan)
    typical = within[usual].nanmedian().where(within[usual].isfinite().any(), within.nanmedian())
    typical = typical.nan_to_num(0.5).clamp_max(0.9999)
    within = (((sizes - 1) * within.nan_to_num() + typical / 2) / (sizes - 0.5)).clamp(0.05, 0.99999)
    centres = sums / (sizes * within.sqrt())[:, None]  # Their products estimate the cosines of the true centres.
    rivals = nearest(centres, 1, exact=False)[:, 0]

    outward, inward = around == rivals[own, None], rivals[around] == own[:, None]
    links = total((outward * graph.weights).sum(dim=1)) + sums_by(around[inward], graph.weights[inward], len(sizes))
    near, logs = total((labelled[graph.neighbours] * graph.weights).sum(dim=1)), sizes[usual].log()
    label_rate = near[:known].sum() / sizes[:known].sum().clamp_min(1)

    def size_fit(size: Tensor) -> Tensor:
        """Return the logarithm of a Student's t density, up to a factor, that is fitted to the known classes' sizes."""
        return -(((size.log() - logs.median()) / (2 * logs.std(correction=0) + 0.3)) ** 2).log1p() * bool(known)

    terms = {
        "constant": torch.ones_like(sizes),
        "links": (links * (1 / sizes + 1 / sizes[rivals]) + 0.01).log(),
        "purity": total(((around == own[:, None]) * graph.weights).sum(dim=1)) / sizes,
        "likeness": torch.linalg.vecdot(centres, centres[rivals]).relu(),  # Centring alone makes some cosines negative.
        "labels_near": near / sizes / (label_rate + 0.02),
        # This is from the chance that none of the rival's labels would fall on this part of it.
        "labels_expected": (total(labelled)[rivals] * (sizes / sizes[rivals]).log1p()).log1p(),
        "size_fit": size_fit(sizes) + size_fit(sizes[rivals]) - size_fit(sizes + sizes[rivals]),
        "no_labels": torch.full_like(sizes, not known),
        "share_new": (sizes[known:].sum() / len(own) + 0.03).log().expand_as(sizes),
    }
    return terms, rivals


def first_pieces(graph: Graph, known: int) -> Tensor:
    """Link each unlabelled row to its nearest neighbour, as FINCH does (Sarfraz et al., 2019)."""
    first = graph.neighbours[:, :1]
    return torch.where(
        graph.labels < 0, known + components(first, torch.ones_like(first, dtype=torch.bool)), graph.labels
    )


def _split(graph: Graph, mixture: Mixture) -> Tensor:
    """Cut every category in two. The half with fewer labels leaves, but for those."""
    own, count, labelled = mixture.assignments, len(mixture.sizes), graph.labels >= 0
    second = halves(graph.rows, own, count)
    leaves = second ^ (sums_by(own, labelled * (2.0 * second - 1), count) > 0)[own]
    return own + count * (leaves & ~labelled)


def merging(graph: Graph, mixture: Mixture, known: int, fewest: int, tuning: Tuning) -> Iterator[Stage]:
    """Yield ever fewer categories, down to `fewest` or the known classes alone."""
    near_misses = graph.rows.new_zeros(len(graph.rows))
    while (count := len(mixture.sizes)) > max(1, known):
        terms, rivals = distinctness(graph, known, mixture)
        terms, rivals = {name: values[known:] for name, values in terms.items()}, rivals[known:]
        yield Stage(mixture, terms, odds := weighted(terms, tuning.distinctness), rivals, near_misses)
        if count <= fewest:
            return
        due = max(1, int((odds < tuning.least_odds).sum()) // 2, (count - fewest) // 10 * bool(fewest))
        weakest = odds.argsort(stable=True)[: min(count - fewest, due)]
        sources, targets = disjoint_joins(known + weakest, rivals[weakest])
        chances = odds.new_zeros(count).index_put_((sources,), odds[sources - known].sigmoid())
        into = torch.arange(count, device=odds.device).index_put_((sources,), targets)
        near_misses = near_misses.maximum(chances[mixture.assignments])
        mixture = fit_mixture(graph, into[mixture.assignments], 1, tuning)
    yield Stage(mixture, {}, mixture.sizes[:0], mixture.assignments[:0], near_misses)


def _without_slips(graph: Graph, known: int, mixture: Mixture, tuning: Tuning) -> Tensor:
    """A class whose only label lies in another's midst keeps that row, and takes no others from it."""
    own, labels = mixture.assignments, graph.labels[graph.labels >= 0].bincount(minlength=len(mixture.sizes))
    if known < 2 or labels[:known].min() > 1:
        return own
    terms, rivals = distinctness(graph, known, mixture)
    odds = weighted(terms, {**tuning.distinctness, "labels_near": 0, "labels_expected": 0})
    slips = (labels == 1) & (labels[rivals] > 2) & (odds < tuning.least_odds)
    return torch.where(slips[own] & (graph.labels < 0), rivals[own], own)


def choose_categories(graph: Graph, known: int, n_clusters: int | None, tuning: Tuning) -> Stage:
    """Return the first stage whose new categories are all distinct, or that has at most `n_clusters`."""
    mixture, near_misses = fit_mixture(graph, first_pieces(graph, known), 1, tuning), graph.rows.new_zeros(())
    for again in range(1 + tuning.splits):
        mixture = fit_mixture(graph, _split(graph, mixture), 3, tuning) if again else mixture
        for stage in merging(graph, mixture, known, n_clusters or 0, tuning):
            distinct = (stage.odds >= tuning.least_odds).all() and (
                not known or (stage.odds >= tuning.first_odds).any()
            )
            if distinct and not n_clusters:
                break
        mixture = fit_mixture(graph, stage.mixture.assignments, FINAL_ROUNDS, tuning)
        near_misses = near_misses.maximum(stage.near_misses)
    mixture = m_step(graph.rows, _without_slips(graph, known, mixture, tuning), tuning)
    order = known + mixture.sizes[known:].argsort(descending=True, stable=True)
    numbers = torch.cat([torch.arange(known, device=order.device), order]).argsort()
    return stage._replace(near_misses=near_misses, mixture=m_step(graph.rows, numbers[mixture.assignments], tuning))


def at_labels_scale(rows: Tensor, assignments: Tensor, known: int, tuning: Tuning) -> Tuning:
    """Ask more of a new category if the known classes are broad: if, without their labels, they fall into parts."""
    if (classes := min(known, _SCALE_CLASSES)) < 2:
        return tuning
    rows = rows[assignments < classes]
    rows = rows[:: len(rows) // _SCALE_ROWS + 1].float()
    graph = knn_graph(rows, assignments.new_full((len(rows),), -1), nearest(rows, tuning.neighbours), tuning)
    stages = merging(graph, fit_mixture(graph, first_pieces(graph, 0), 1, tuning), 0, classes + 1, tuning)
    weakest = [float(stage.odds.min()) for stage in stages if classes < len(stage.odds) <= 1.5 * classes + 1]
    excess = tuning.strictness * float(np.clip(weakest, -6, 6).mean()) if weakest else 0
    if excess <= 0:
        return tuning
    return tuning._replace(distinctness={**tuning.distinctness, "constant": tuning.distinctness["constant"] - excess})


def count_estimate(stage: Stage, known: int, neighbours: Tensor, tuning: Tuning) -> dict[str, Any]:
    """Return the number of categories found, the probability of each true number, and the range that holds 90% of it.

    A new category may be no class. And where categories overlap or have a long tail, some classes have gone unfound.
    """
    (own, _, sizes, *_), chances = stage.mixture, stage.odds.sigmoid()
    overlap, tail = (own[neighbours] != own[:, None]).float().mean(), (sizes.log().std(correction=0) - 0.25).relu()
    missed = float(overlap + tuning.tail_missed * tail) * ((count := len(sizes)) - known + 3)
    mean = count + missed - float((1 - chances).sum())
    deviation = math.hypot(0.3 + missed, float((chances * (1 - chances)).sum().sqrt()))
    numbers = np.arange(
        max(1, known, min(count, math.floor(mean - 4 * deviation))), max(count, math.ceil(mean + 4 * deviation)) + 1
    )
    shares = np.exp(-(((numbers - mean) / deviation) ** 2) / 2) + 1e-12
    shares /= shares.sum()
    low, high = (int(numbers[(shares.cumsum() < share).sum()]) for share in (0.05, 0.95))
    curve = [[int(number), round(float(share), 6)] for number, share in zip(numbers, shares, strict=True)]
    return {"classes": count, "range": [min(low, count), max(high, count)], "curve": curve}
