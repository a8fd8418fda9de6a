"""Rare categories, which a mixture would absorb.

Labelled images must be no tighter than the others here, so the rows are in a metric that was learned without labels.
"""

from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .distinctness import Pruning, Stage, first_above
from .metric import sums_by
from .mixture import temperature

MOST_ROWS = 3000  # a path holds the cosines of all pairs
CANDIDATE = -2.5  # the least log-odds of a rare category. A false one costs few images, and a missed one is a loss.
LARGE = 2.6  # is added to those for each e-fold by which a group is larger than a quarter of the usual category
UNEVEN, EVEN = 0.56, 9.0  # and this, for each unit by which the deviation of log sizes falls short of the first
VARIED, VARIED_ODDS = 2.0, -0.7  # and this, for each unit by which parts of the known classes reach above the second
REFUTED = -2.4  # a mixture's category with lower odds is dissolved


class Candidates(NamedTuple):
    """Groups that may be categories, beside the known classes."""

    rows: Tensor  # that were looked at
    stage: Stage
    best: float  # the odds of the most distinct, once the doubtful have joined the others
    strictness: float  # to add to the odds that are asked of them, if the known classes are varied within


def _sample(rows: Tensor, labels: Tensor, choices: Tensor, seed: int) -> Tensor:
    """As many from each category, and the images that are furthest from theirs, among which a rare class will be."""
    if len(rows) <= MOST_ROWS:
        return torch.arange(len(rows))
    sizes = choices.bincount()
    fits = (rows * F.normalize(sums_by(choices, rows, len(sizes)))[choices]).sum(dim=1)
    draws = torch.rand(len(rows), generator=torch.Generator().manual_seed(seed)) * sizes[choices]
    draws[fits.masked_fill(labels >= 0, 2).argsort(stable=True)[: MOST_ROWS // 6]] = -1
    draws[np.unique(labels, return_index=True)[1]] = -2
    return draws.argsort(stable=True)[: max(MOST_ROWS, 3 * len(sizes))].sort().values


def _strictness(rows: Tensor, known: int, warmth: float) -> float:
    """`rows` are the known classes' images. Without their labels, they should fall into no more groups than that."""
    if known < 2:
        return 0.0
    path = Pruning(rows, torch.full((len(rows),), -1), 0, warmth).path()
    if not (stages := list(takewhile(lambda stage: len(stage.odds) > known, path))):
        return 0.0
    counts, weakest = np.array([(len(odds), odds.min().clamp(-6, 6)) for _, odds in reversed(stages)]).T
    return VARIED * max(
        0.0, np.interp(np.linspace(known + 1, 1.5 * known + 1, 5), counts, weakest).mean() - VARIED_ODDS
    )


def find_candidates(rows: Tensor, labels: Tensor, known: int, choices: Tensor, seed: int) -> Candidates:
    kept, warmth = _sample(rows, labels, choices, seed), temperature(rows, labels)
    path = Pruning(rows[kept], labels[kept], known, warmth).path()
    stage = first_above(path, CANDIDATE)
    later = stage if (stage.odds > -1).all() else first_above(path, -1)
    strictness = _strictness(rows[kept][later.choices < known], known, warmth) if len(stage.odds) else 0.0
    return Candidates(kept, stage, max(later.odds.tolist(), default=CANDIDATE), strictness)


def carve(choices: Tensor, known: int, candidates: Candidates) -> list[Tensor]:
    """The images of each candidate that the mixture's `choices` lack and that is distinct enough, best first."""
    (groups, odds), sizes = candidates.stage, choices.bincount().clamp_min(1).float()
    seen = choices[candidates.rows]
    shared = sums_by(groups, F.one_hot(seen, len(sizes)).float(), known + len(odds))
    needed = torch.zeros(len(odds))
    if len(sizes) > known:
        large = (4 * shared[known:].sum(dim=1) / seen.bincount().median().clamp_min(1)).log().relu()
        needed = CANDIDATE + LARGE * large + EVEN * (UNEVEN - sizes.log().std()).relu()
    spare = F.pad(odds - needed - candidates.strictness, (known, 0))
    spare[shared.argmax(dim=0)[known:]] = 0  # the mixture has these
    return [
        candidates.rows[groups == group] for group in spare.argsort(descending=True, stable=True) if spare[group] > 0
    ]


def without_refuted(rows: Tensor, labels: Tensor, known: int, choices: Tensor, kept: Tensor) -> Tensor:
    """`choices`, renumbered, less the new categories that are plainly no class. Only the `kept` rows are weighed."""
    pruning = Pruning(rows[kept], labels[kept], known, temperature(rows, labels))
    while True:
        present, seen = choices[kept].unique(return_inverse=True)
        odds = pruning.odds(seen)
        if (odds > REFUTED).all():
            renumbered: Tensor = choices.unique(return_inverse=True)[1]
            return renumbered
        members, others = choices == present[known + odds.argmin()], choices.unique()
        others = others[others != present[known + odds.argmin()]]
        centres = F.normalize(sums_by(choices, rows, int(choices.max()) + 1))[others]
        choices = choices.masked_scatter(members, others[(rows[members] @ centres.T).argmax(dim=1)])
