"""What a clustering leaves behind, and how that answers for any row. A model carries all of its weights."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import search

# Stored models rely on these numbers, so none of them can be tuned.
TERMS = ("lead", "gap", "votes", "knn_distance", "beyond_limit", "outlying")
VOTERS = 10
UNFAMILIAR_AT_MOST = 0.49  # The confidence of a row that fits no category.
_BLOCK = 2**15  # rows of the memory that are compared at a time


class Head(NamedTuple):
    centre: Tensor  # (width,): the mean feature
    projection: Tensor  # (width, metric width): into the metric
    prototypes: Tensor  # (categories, metric width)
    sharpness: Tensor  # turns cosines with the prototypes into logits
    log_prior: Tensor  # (categories,)
    reach: Tensor = torch.zeros(())  # Only a model of format 1, which has no memory, uses this.


class Memory(NamedTuple):
    """The clustered rows, and a logistic model of whether a row belongs with most of its category."""

    rows: Tensor  # (rows, metric width), in float16
    categories: Tensor  # (rows,)
    held: Tensor  # (rows,): whether a row keeps its category, whatever its features say
    sharpness: Tensor  # turns cosines with neighbours into their weights
    twin: Tensor  # The cosine distance within which a row is a clustered one, or of its burst.
    limit: Tensor  # The `knn_distance` beyond which a row is unfamiliar.
    spreads: Tensor  # (categories,): the mean cosine distance of a category's rows from its centre
    weights: Tensor  # of `TERMS`
    row_odds: Tensor  # (rows,): what a row adds to the log-odds of those that it votes for
    category_odds: Tensor  # (categories,)


class Prediction(NamedTuple):
    logits: Tensor  # (rows, categories). The likeliest category's probability is its confidence.
    unfamiliar: Tensor  # (rows,)
    odds: Tensor  # (rows,): the logistic model's log-odds
    confidence: Tensor  # (rows,). With under three categories, it can be lower than the likeliest one's probability.


def upgraded_memory(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 2 stored the terms of each row and category, and not their weights. These are the ones that it used."""
    kept = {name: stored[name] for name in Memory._fields if name in stored}
    if "traits" not in stored:
        return kept
    new, size, spread, cohesion, oversize = stored["traits"].unbind(dim=1)
    odds = -4.89 - 0.22 * new + 0.25 * size.log().clamp_max(4) + 3.26 * cohesion - 0.84 * oversize
    return kept | {
        "spreads": spread.clone(),
        "weights": spread.new_tensor([0.47, 0.97, 1.19, 0.05, -2.58, -0.98]),
        "row_odds": stored["support"].float() @ spread.new_tensor([1.01, -1.19]),
        "category_odds": odds - 0.11 * (spread / spread.mean()).log().clamp(-1.5, 1.5),
    }


def knn_distance(cosines: Tensor, spreads: Tensor) -> Tensor:
    """Return each row's mean distance to its two nearest, with some allowance for the `spreads` of their category."""
    return (1 - cosines[:, :2].mean(dim=1)).clamp_min(1e-3) / spreads**0.3


def _nearest(memory: Memory, rows: Tensor) -> Tensor:
    blocks = [(rows @ part.float().T).topk(min(VOTERS + 1, part.shape[0])) for part in memory.rows.split(_BLOCK)]
    best = torch.cat([block.values for block in blocks], dim=1).topk(min(VOTERS + 1, memory.rows.shape[0])).indices
    return torch.cat([block.indices + _BLOCK * n for n, block in enumerate(blocks)], dim=1).gather(1, best)


def _with_confidence(logits: Tensor, chosen: Tensor, confidence: Tensor) -> Tensor:
    """The other categories share what the `chosen` one lacks by their `logits`, but none may overtake it."""
    count = logits.shape[1]
    confidence = confidence.clamp_min(1.01 / count)
    shares, even = logits.scatter(1, chosen, -1e4).softmax(dim=1), 1 / (count - 1)
    room = (0.995 * confidence / (1 - confidence) - even) / (shares.amax(dim=1, keepdim=True) - even).clamp_min(1e-6)
    others = (1 - confidence) * (even + room.clamp(0.0, 1.0) * (shares - even))
    return others.scatter(1, chosen, confidence).clamp_min(1e-12).log()


def predict(memory: Memory, rows: Tensor, logits: Tensor, cosines: Tensor, nearest: Tensor | None = None) -> Prediction:
    """Add the neighbours' votes to the `logits` of `rows`, whose `cosines` with the prototypes are (rows, categories).

    `nearest` are their neighbours in the memory, if those are known. A clustered row does not vote for itself.
    """
    nearest = _nearest(memory, rows) if nearest is None else nearest
    near = (memory.rows[nearest].float() * rows[:, None]).sum(dim=2)
    twin, first = 1 - near[:, :1] < memory.twin, nearest[:, :1]
    if memory.rows.shape[0] > 1:
        near, nearest = (torch.where(twin, part[:, 1:], part[:, :-1]) for part in (near, nearest))
    weights, voters = (memory.sharpness * near).softmax(dim=1), memory.categories[nearest]
    votes = torch.zeros_like(logits).scatter_add(1, voters, weights)
    logits = logits + (votes + 1 / logits.shape[1]).log()
    chosen = torch.where(twin & memory.held[first], memory.categories[first], logits.argmax(dim=1, keepdim=True))

    remoteness = (knn_distance(near, memory.spreads[voters[:, 0]]) / memory.limit).log()[:, None]
    lead = logits.gather(1, chosen) - logits.scatter(1, chosen, -1e4).logsumexp(dim=1, keepdim=True)
    distance, rival = 1 - cosines.gather(1, chosen), 1 - cosines.scatter(1, chosen, -1.0).amax(dim=1, keepdim=True)
    terms = {
        "lead": lead.clamp(0.0, 30.0).log1p(),
        "gap": (rival.clamp_min(1e-6) / distance.clamp_min(1e-6)).log().clamp(-1.0, 3.0),
        "votes": votes.gather(1, chosen),
        "knn_distance": remoteness.clamp(-1.5, 0.0),
        "beyond_limit": remoteness.relu(),
        "outlying": (distance.clamp_min(1e-6) / memory.spreads[chosen]).log().clamp(-1.0, 2.0),
    }
    odds = torch.cat([terms[name] for name in TERMS], dim=1) @ memory.weights + memory.category_odds[chosen[:, 0]]
    odds, unfamiliar = odds + (weights * memory.row_odds[nearest]).sum(dim=1), remoteness[:, 0] > 0
    confidence = torch.where(unfamiliar, odds.sigmoid().clamp_max(UNFAMILIAR_AT_MOST), odds.sigmoid())
    confidence = confidence.clamp(min(1.01 / logits.shape[1], UNFAMILIAR_AT_MOST), 1 - 1e-4)
    logits = _with_confidence(logits, chosen, confidence[:, None]) if logits.shape[1] > 1 else logits
    return Prediction(logits, unfamiliar, odds, confidence)


def predictions(head: Head, memory: Memory, features: Tensor, nearest: Tensor | None = None) -> Iterator[Prediction]:
    """Yield the answers for `features` a chunk at a time, as `discover`'s network gives them."""
    rows = F.normalize((features - head.centre) @ head.projection)
    if nearest is None:
        nearest = search(rows, memory.rows.float(), min(VOTERS + 1, len(memory.rows)), exact=False)
    for part, near in zip(*(both.split(2**18 // len(head.prototypes) + 1) for both in (rows, nearest)), strict=True):
        cosines = part @ head.prototypes.T
        yield predict(memory, part, head.sharpness * cosines + head.log_prior, cosines, near)
