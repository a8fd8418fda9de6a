"""Pairs of categories to ask about, and how many photos merging each should put right."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ..annotations.replay import Assignments

# Of the terms below, so that their sum is the log-odds that the two are the same. They are fitted with the groups'.
WEIGHTS = {
    "constant": -6.17,
    "near": 2.29,
    "crossing": 2.84,
    "both_new": 1.06,
    "smaller": -0.88,
    "larger": 0.55,
    "unlabelled": 3.7,
    "not_nearest": -0.1,
}
PARTNERS = 3
PUT_RIGHT = 0.7  # by a merge, of the smaller category's photos


class Pair(NamedTuple):
    categories: list[int]
    terms: np.ndarray
    smaller: int  # photos

    @property
    def worth(self) -> float:
        return PUT_RIGHT * self.smaller * float(expit(self.terms @ list(WEIGHTS.values())))


def pairs(current: Assignments) -> Iterator[Pair]:
    """Each new category, with those that are most like it."""
    centres, present = current.centres, np.flatnonzero(current.sizes)
    usual_size = np.median(current.sizes[present])
    for category in filter(current.is_new, present.tolist()):
        others, model, own = present[present != category], current.round.model, current.category == category
        chances = np.bincount(current.became[model.ranked[own]].ravel(), model.chances[own].ravel(), len(current.names))
        for rank, other in enumerate(others[(-centres[others] @ centres[category]).argsort()[:PARTNERS]].tolist()):
            sizes = current.sizes[[category, other]]
            terms = {
                "constant": 1,
                "near": -np.log(max(1e-3, 1 - centres[other] @ centres[category]) / current.usual_distance),
                "crossing": np.sqrt(chances[other] / max(1, chances.sum())),
                "both_new": current.is_new(other),
                "smaller": np.log(sizes.min() / usual_size),
                "larger": np.log(sizes.max() / usual_size),
                "unlabelled": not (current.labels[category] and current.labels[other]),
                "not_nearest": rank > 0,
            }
            yield Pair([category, other], np.array([terms[name] for name in WEIGHTS]), int(sizes.min()))
