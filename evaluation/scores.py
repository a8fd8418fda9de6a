"""The protocols' scores, in percent, from one confusion matrix of (true class, category).

The first `known` rows and columns are the known classes.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

Counts = NDArray[np.int64]


def matched(confusion: Counts) -> Counts:
    """For each true class, its images in the category that the best one-to-one match gives it."""
    rows, columns = linear_sum_assignment(confusion, maximize=True)
    correct = np.zeros(len(confusion), np.int64)
    correct[rows] = confusion[rows, columns]
    return correct


def _percent(correct: Counts, images: Counts) -> float | None:
    return float(100 * correct.sum() / images.sum()) if images.sum() else None


def _entropy(counts: Counts) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _nmi(confusion: Counts) -> float:
    apart = _entropy(confusion.sum(0)) + _entropy(confusion.sum(1))
    return max(0.0, 200 * (apart - _entropy(confusion)) / apart) if apart else 100.0


def _ari(confusion: Counts) -> float:
    both, true, chosen, pairs = (
        float((counts * (counts - 1.0) / 2).sum())
        for counts in (confusion[confusion > 0], confusion.sum(1), confusion.sum(0), confusion.sum())
    )
    expected = true * chosen / pairs if pairs else 0
    best = (true + chosen) / 2
    return 100 * (both - expected) / (best - expected) if best != expected else 100.0


def score(confusion: Counts, known: int, protocol: str) -> dict[str, float | None]:
    """OSSL matches the novel block on its own and leaves known classes as named. GCD makes one match.

    That match may give a novel class the output of a known one. `novel_strict` allows only new categories.
    """
    if not confusion.any():
        return dict.fromkeys(("all", "seen", "novel", "novel_strict", "nmi", "ari"))
    overall = matched(confusion)
    as_named = _percent(confusion.diagonal()[:known], confusion[:known])
    strict = _percent(matched(confusion[known:, known:]), confusion[known:])
    scores = {"all": _percent(overall, confusion)}
    if protocol == "ossl":
        scores |= {"seen": as_named, "novel": strict}
    else:
        scores |= {
            "seen": _percent(overall[:known], confusion[:known]),
            "novel": _percent(overall[known:], confusion[known:]),
            "seen_as_named": as_named,
        }
    return scores | {"novel_strict": strict, "nmi": _nmi(confusion), "ari": _ari(confusion)}
