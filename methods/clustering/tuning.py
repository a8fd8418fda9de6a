"""Every tuned number of the clustering. `python -m tools.fit_clustering` fits the weights."""

from collections.abc import Mapping
from typing import NamedTuple


class Tuning(NamedTuple):
    neighbours: int = 10  # of a row. They are chosen, in the learned metric, among three times as many.
    burst: float = 0.2  # Rows within this share of the usual distance in a class are frames of one burst.
    longest_burst: int = 40  # More rows than this, if they are like nothing else, are a class.
    label_weight: float = 3.0  # of a labelled row against another, in the metric and in votes
    label_evidence: float = 40  # The number of rows that the density of labels around a row counts as.
    shrinkage: float = 0.5  # The share of the mean variance that whitening adds to every direction.
    temperature: float = 0.07  # of the mixture, as a share of the mean distance of a row from its centre
    vote_temperature: float = 0.25  # of the neighbours' weights, as a share of their mean distance
    prior_power: float = 0.25  # of the categories' sizes, in the prior
    least_odds: float = -0.55  # The log-odds of being a class that a new category needs.
    first_odds: float = 0.8  # Unless one new category has these log-odds, nothing is new.
    strictness: float = 1.0  # Where parts of known classes have positive log-odds, this share of them is asked too.
    splits: int = 1  # How often every category is cut in two, and the halves merged again where they are one.
    tail_missed: float = 0.35  # Classes that go unfound, for each new category and each unit of the sizes' log spread.
    unfamiliar: float = 0.04  # The share of the clustered rows that lie beyond the limit of familiarity.
    label_noise: float = 0.02  # The share of labels that is expected to be wrong.
    doubted: float = 0.25  # A label is doubted if another category is this likely to be right.
    inertia: float = 1.0  # The precision of the prior that holds fitted weights, against what hidden labels show.
    placed: float = 0.7  # The share of the new categories that is expected to hang under a true ancestor.
    # Each of these logistic models gives log-odds, as the sum of its terms with these weights.
    distinctness: Mapping[str, float] = {
        "constant": 0.29,
        "links": -0.7,
        "purity": 1.02,
        "no_labels": -0.5,
        "likeness": -3.88,
        "labels_near": -7.81,
        "labels_expected": 0.57,
        "size_fit": 0.67,
        "share_new": 0.22,
    }
    confidence: Mapping[str, float] = {
        "constant": -3.02,
        "lead": 0.28,
        "gap": 1.25,
        "votes": 2.03,
        "near_miss": -3.52,
        "cohesion": 1.67,
    }
    placement: Mapping[str, float] = {"constant": -0.13, "nearest": 8.97, "nearest_outside": -8.49, "breadth": 0.66}


TUNING = Tuning()
