"""Whether a category may be two kinds in one. It needs no torch, since the review page asks it too."""

import numpy as np
from scipy.special import expit

# Of the terms in `terms`, so that their sum is log-odds. `python -m tools.fit_questions` fits them.
WEIGHTS = {"constant": -4.84, "doubt": 3.26, "apart": 1.76, "balance": 2.37, "size": -0.37, "spread": 1.73}
FEWEST = 6  # images that could show two kinds
MIXED = 0.25  # the chance from which a category is called possibly mixed


def unit(rows: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-9)
    return scaled


def centres_of(rows: np.ndarray, categories: np.ndarray, count: int) -> np.ndarray:
    return unit(np.stack([rows[categories == category].sum(axis=0) for category in range(count)]))


def halves(rows: np.ndarray) -> np.ndarray:
    """By 2-means from the widest axis: how far each row leans to the smaller half, or below 0 to the larger."""
    offsets = rows - rows.mean(axis=0)
    axis = offsets[np.linalg.norm(offsets, axis=1).argmax()]
    for _ in range(10):
        axis = unit(offsets.T @ (offsets @ axis))
    lean = offsets @ axis
    for _ in range(5):
        lean = rows @ (unit(rows[lean > 0].sum(axis=0)) - unit(rows[lean <= 0].sum(axis=0)))
    leaning: np.ndarray = lean if 2 * (lean > 0).sum() <= len(rows) else -lean
    return leaning


def terms(rows: np.ndarray, categories: np.ndarray, confidence: np.ndarray, count: int) -> np.ndarray:
    """(categories, terms). A labelled image has a `confidence` of 1. Too small a category has only the constant."""
    centres, table = centres_of(rows, categories, count), np.zeros((count, len(WEIGHTS)))
    cosines = centres @ centres.T - 2 * np.eye(count)
    usual_gap = max(1e-3, float(np.median(1 - cosines.max(axis=1))))
    distances, table[:, 0] = 1 - (rows * centres[categories]).sum(axis=1), 1
    for category in np.flatnonzero(np.bincount(categories) >= FEWEST):
        own, sure = rows[members := categories == category], confidence[members]
        second = halves(own) > 0
        gap = 1 - unit(own[second].sum(axis=0)) @ unit(own[~second].sum(axis=0))
        table[category, 1:] = (
            1 - sure[sure < 1].mean() if (sure < 1).any() else 0,
            min(2, gap / usual_gap),
            second.mean(),
            np.log(min(len(own), 200)),
            min(3, distances[members].mean() / max(1e-3, distances.mean())),
        )
    return table


def mixed_chances(rows: np.ndarray, categories: np.ndarray, confidence: np.ndarray, count: int) -> np.ndarray:
    """For each category: that a fifth or more of its images are of one other kind."""
    chances: np.ndarray = expit(terms(rows, categories, confidence, count) @ list(WEIGHTS.values()))
    return chances
