"""Pairs of categories to ask about, and how many photos merging each should put right."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from .sorting import Sorting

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


def pairs(sorting: Sorting) -> Iterator[Pair]:
    """Each new category, with those that are most like it."""
    centres, present = sorting.centres, np.flatnonzero(sorting.sizes)
    usual_size = np.median(sorting.sizes[present])
    for category in filter(sorting.is_new, present.tolist()):
        others, chances = present[present != category], sorting.round.evidence.chances[sorting.category == category]
        chances = np.bincount(sorting.became, chances.sum(axis=0, dtype=np.float32), len(sorting.names))
        for rank, other in enumerate(others[(-centres[others] @ centres[category]).argsort()[:PARTNERS]].tolist()):
            sizes = sorting.sizes[[category, other]]
            terms = {
                "constant": 1,
                "near": -np.log(max(1e-3, 1 - centres[other] @ centres[category]) / sorting.usual_distance),
                "crossing": np.sqrt(chances[other] / max(1, chances.sum())),
                "both_new": sorting.is_new(other),
                "smaller": np.log(sizes.min() / usual_size),
                "larger": np.log(sizes.max() / usual_size),
                "unlabelled": sorting.is_unnamed(category) or sorting.is_unnamed(other),
                "not_nearest": rank > 0,
            }
            yield Pair([category, other], np.array([terms[name] for name in WEIGHTS]), int(sizes.min()))
