"""Mixtures of unit vectors, from too many categories down to the known ones alone."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.kmeans import Rows, joining_costs, seed_centres
from .metric import sums_by

TEMPERATURE = 0.04
USUAL_SPREAD = 0.1  # the cosine distance of a class's images from its centre that the temperature suits
NEIGHBOUR_TEMPERATURE = 2.5  # times the mixture's, for the weights of an image's neighbours
EVEN, UNEVEN = 0.3, 0.55  # standard deviations of the logarithms of class sizes
_CHUNK = 8192
_SMOOTHING_ROUNDS = 6
_MERGES = 50  # one merge a step for every so many categories


class Mixture(NamedTuple):
    """The known classes come first, and labelled images stay in theirs."""

    sums: Tensor  # of the members, weighted by their probabilities
    sizes: Tensor  # unlabelled images expected of each: the prior, which is what keeps rare categories alive
    choices: Tensor  # each image's most probable category
    power: float  # of the sizes, in the prior


def looseness(rows: Tensor, labels: Tensor) -> float:
    """1, or less where the labelled classes are tighter than `USUAL_SPREAD`."""
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    sizes = labels.bincount(minlength=1)
    others = F.normalize(sums_by(labels, rows, len(sizes))[labels] - rows)
    distances = (1 - (rows * others).sum(dim=1))[sizes[labels] > 1]
    return float((distances.quantile(0.75) / USUAL_SPREAD).clamp(0.05, 1)) if len(distances) else 1.0


def temperature(rows: Tensor, labels: Tensor) -> float:
    return TEMPERATURE * looseness(rows, labels)


def log_prior_of(sizes: Tensor, known: int, power: float) -> Tensor:
    """Up to a constant. Whatever the `power`, a rare category is less likely than one of half the usual size."""
    logs = sizes.log()
    half = logs[: known or None].median() - math.log(2)
    return power * logs.clamp_min(half) + 0.7 * logs.clamp_max(half)


def neighbours_vote(rows: Tensor, neighbours: Tensor, warmth: float) -> Callable[[Tensor], Tensor]:
    """From all rows' probabilities, to what each row's neighbours add to its logits."""
    weights = ((rows[:, None] * rows[neighbours]).sum(dim=2) / NEIGHBOUR_TEMPERATURE / warmth).softmax(dim=1)

    def vote(probabilities: Tensor) -> Tensor:
        votes = F.embedding_bag(neighbours, probabilities, per_sample_weights=weights, mode="sum")
        return (votes + 1 / probabilities.shape[1]).log()

    return vote


def smoothed(
    rows: Tensor,
    neighbours: Tensor,
    labels: Tensor,
    known: int,
    choices: Tensor,
    classes: int,
    power: float,
    strays: list[int],
) -> tuple[Tensor, Tensor]:
    """A few more rounds, in which each image's neighbours have a say. Returns the choices and the categories' sums."""
    probabilities, labelled, warmth = F.one_hot(choices, classes).float(), labels >= 0, temperature(rows, labels)
    given, vote = probabilities[labelled], neighbours_vote(rows, neighbours, warmth)
    for _ in range(_SMOOTHING_ROUNDS * (len(rows) > 1)):
        prior = log_prior_of(probabilities.sum(dim=0) + 0.5, known, power)
        prior[strays] = -torch.inf
        logits = rows @ F.normalize(probabilities.T @ rows).T / warmth + prior + vote(probabilities)
        probabilities = logits.softmax(dim=1).index_put_((labelled,), given)
    return probabilities.argmax(dim=1), probabilities.T @ rows


class Mixtures:
    def __init__(self, rows: Tensor, labels: Tensor, known: int) -> None:
        self._free, self._labels, self._known = rows[labels < 0], labels, known
        self._temperature = temperature(rows, labels)
        self._pinned = sums_by(labels[labels >= 0], rows[labels >= 0], known)

    def _refine(self, sums: Tensor, sizes: Tensor, rounds: int, power: float = 1.0) -> Mixture:
        """Expectation-maximisation, with the sizes to `power` as the prior."""
        choices = self._labels.clone()
        for _ in range(rounds):
            centres, bias = F.normalize(sums) / self._temperature, power * sizes.log()
            sums, sizes = F.pad(self._pinned, (0, 0, 0, len(sums) - self._known)), torch.full_like(sizes, 0.5)
            chosen = []
            for rows in self._free.split(_CHUNK):
                probabilities = torch.addmm(bias, rows, centres.T).softmax(dim=1)
                sums, sizes = sums.addmm(probabilities.T, rows), sizes + probabilities.sum(dim=0)
                chosen.append(probabilities.argmax(dim=1))
            choices[self._labels < 0] = torch.cat(chosen)
        return Mixture(sums, sizes, choices, power)

    def _merge(self, mixture: Mixture, most: int) -> Mixture:
        """Join up to `most` pairs, those that lose least cohesion. Two known classes are never joined."""
        sums, sizes = mixture.sums.clone(), mixture.sizes.clone()
        costs = joining_costs(sums, sums)
        least, partners = costs.masked_fill(torch.ones_like(costs).tril().bool(), torch.inf).min(dim=0)
        kept, touched = torch.ones(len(sums), dtype=torch.bool), set[int]()
        for category in (least[self._known :].argsort(stable=True)[:most] + self._known).tolist():
            if touched.isdisjoint(pair := (category, partner := int(partners[category]))):
                touched.update(pair)
                sums[partner] += sums[category]
                sizes[partner] += sizes[category]
                kept[category] = False
        return self._refine(sums[kept], sizes[kept], 2)

    def settle(self, mixture: Mixture) -> Mixture:
        """The known classes' sizes are the surest. If they are even, the prior leans against large categories."""
        logs = (mixture.sizes[: self._known] + 5).log()
        spread = (((logs - logs.mean()).square().sum() + 2 * UNEVEN**2) / (self._known + 1)).sqrt()
        power = float((2 * (spread - EVEN) / (UNEVEN - EVEN) - 1).clamp(-1, 1))
        return self._refine(mixture.sums, mixture.sizes, 25, power)

    def path(self, start: int, visit: int, seed: int) -> Iterator[Mixture]:
        """From `start` categories downwards. One of the mixtures has `visit` categories."""
        generator = torch.Generator().manual_seed(seed)
        centres = seed_centres(Rows.of(self._free), F.normalize(self._pinned), start, generator, 2)
        mixture = self._refine(centres, torch.ones(start), 6, power=0.0)
        while True:
            yield mixture
            if (count := len(mixture.sums)) <= max(1, self._known):
                return
            mixture = self._merge(mixture, min(max(1, count // _MERGES), count - visit if count > visit else count))
