"""Whether any image is of no known class. The rows are in a metric that was learned without labels."""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .distinctness import Stage
from .metric import sums_by
from .rare import Candidates

WEIGHTS = -3.45, 0.74, 2.23, 1.41  # a constant; of the best candidate's odds; of the mixture's verdict; of remoteness
PLAINLY_NEW = 3.1  # the log-odds at which a candidate needs no other evidence
ISLAND_ODDS, ISLAND_GAP = 1.0, 4.3  # or these, if the nearest outsider is so many times further than the nearest member


def _remoteness(rows: Tensor, labels: Tensor) -> float:
    """How much further unlabelled images lie from the known classes than labelled ones do, as a standard score.

    Images are ranked among those nearest to the same class (van Elteren's test), since classes differ in their spread.
    """
    given = labels >= 0
    sizes = labels[given].bincount()
    sums = sums_by(labels[given], rows[given], len(sizes))
    cosines = rows @ F.normalize(sums).T
    cosines[given, labels[given]] = (rows[given] * F.normalize(sums[labels[given]] - rows[given])).sum(dim=1)
    (nearness, nearest), witnesses = cosines.max(dim=1), given & (sizes[labels] > 1)
    excess, variance = 0.0, 1e-9
    for label in nearest[witnesses].unique():
        labelled, unlabelled = (nearness[some & (nearest == label)] for some in (witnesses, ~given))
        images = len(labelled) + len(unlabelled)
        excess += float((labelled[:, None] - unlabelled).sign().sum()) / 2 / math.sqrt(len(labelled) * images)
        variance += len(unlabelled) * (images + 1) / images / 12
    return excess / math.sqrt(variance)


def _isolation(rows: Tensor, stage: Stage, known: int) -> float:
    """Above 0 if some candidate is an island. One rare class among many known ones leaves no other trace."""
    best = -math.inf
    for group, odds in enumerate(stage.odds.tolist(), known):
        if odds > ISLAND_ODDS and (members := stage.choices == group).sum() > 2:
            inside = 1 - (rows[members] @ rows[members].T).fill_diagonal_(-1).amax(dim=1).median()
            outside = 1 - (rows[members] @ rows[~members].T).amax(dim=1).median()
            best = max(best, float((outside / inside.clamp_min(1e-6) / ISLAND_GAP).log()))
    return best


def novelty(rows: Tensor, labels: Tensor, known: int, candidates: Candidates, mixture_has_new: bool) -> float:
    """The log-odds."""
    rows, labels = rows[candidates.rows], labels[candidates.rows]
    together = np.dot(WEIGHTS, [1, candidates.best, mixture_has_new, np.clip(_remoteness(rows, labels), -1, 5)])
    return max(float(together), 2 * (candidates.best - PLAINLY_NEW), 2 * _isolation(rows, candidates.stage, known))
