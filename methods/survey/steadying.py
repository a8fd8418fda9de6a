"""Corrections move the images that they say something about, and no others.

A fresh survey with more labels draws every border anew, and some right answers would turn wrong by chance.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import search
from .metric import sums_by

TYPICAL = 0.15  # the least mean rank of the corrected images in a category, from 0 to 1, for all of it to follow them
MARGIN = 0.3  # by which an image must be nearer to a correction than to the centre of its own category's others


def _takeovers(rows: Tensor, labels: Tensor, known: int, before: Tensor, fresh: Tensor) -> Tensor:
    """By image: whether its unnamed category has been given a name, which the fresh survey gives it too."""
    taken = torch.zeros(len(rows), dtype=torch.bool)
    for category in before[(labels >= 0) & (before >= known)].unique().tolist():
        members = before == category
        own, given, proposed = rows[members], labels[members], fresh[members]
        ranks = (own * F.normalize(own.sum(dim=0) - own)).sum(dim=1).argsort().argsort().add(0.5) / len(own)
        names = given[given >= 0].unique().tolist()
        names = [name for name in names if ranks[given == name].mean() > TYPICAL or len(own) < 8]
        follows = torch.isin(proposed, torch.tensor(names, dtype=torch.long))
        if 2 * follows.sum() > len(own):
            # What the fresh survey still keeps apart stays a category. A stray image or two goes where that says.
            apart = ~follows & (proposed >= known)
            taken[members] = ~apart
    return taken


def steadied(rows: Tensor, labels: Tensor, known: int, before: Tensor, fresh: Tensor) -> Tensor:
    """Each image's category, numbered as in `before`, where the known classes come first and -1 is a new image."""
    labelled = (labels >= 0).nonzero()[:, 0]
    choices = torch.where(labels >= 0, labels, before)
    if len(labelled):
        witness = labelled[search(rows, rows[labelled], 1)[:, 0]]
        corrected = (labels[witness] != before[witness]) & (labels[witness] == fresh)
        sums = sums_by(choices[choices >= 0], rows[choices >= 0], max(known, int(choices.max()) + 1))
        sizes = choices[choices >= 0].bincount(minlength=len(sums))
        stays = (rows * (sums[choices] - rows)).sum(dim=1) / (sizes[choices] - 1).clamp_min(1)
        goes = (rows * sums[fresh.clamp_max(known - 1)]).sum(dim=1) / sizes[fresh.clamp_max(known - 1)]
        moved = (corrected & (1 - goes < (1 - MARGIN) * (1 - stays))) | _takeovers(rows, labels, known, before, fresh)
        choices = torch.where(moved & (labels < 0), fresh, choices)
    if (new := choices < 0).any():
        choices[new] = choices[~new][search(rows[new], rows[~new], 1)[:, 0]]
    return choices
