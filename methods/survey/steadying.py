"""Corrections move the images that they say something about, and no others.

A fresh survey with more labels draws every border anew, and some right answers would turn wrong by chance.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import search
from .metric import sums_by

# The least mean rank, from 0 to 1, of the images that name a category: if the fresh survey names it too, and if not.
TYPICAL, SURELY_TYPICAL = 0.1, 0.35
MANY = 8  # labels, which can name a category even if the fresh survey finds the rest of it new
MARGIN = 0.35  # by which an image must be nearer to a corrected class than to the rest of its own category


def _name(rows: Tensor, labels: Tensor, known: int, fresh: Tensor) -> int | None:
    """For the rows of an unnamed category: the label that is most typical of it, if the category should take that.

    It should not if its labelled images are only strangers in it, or if the fresh survey still finds it to be new.
    """
    free, names = labels < 0, labels[labels >= 0].unique()
    ranks = (rows * F.normalize(rows[free].sum(dim=0) - rows * free[:, None])).sum(dim=1).argsort().argsort().add(0.5)
    given = labels[:, None] == names
    typical = ranks / len(rows) @ given.float() / given.sum(dim=0)
    best = (typical - 0.2 / given.sum(dim=0).sqrt()).argmax()  # one image may be typical by luck
    if 2 * (fresh[free] < known).sum() <= free.sum() and given[:, best].sum() < MANY:
        return None
    agreed = 2 * torch.isin(fresh[free], names).sum() > free.sum()
    return int(names[best]) if typical[best] > (TYPICAL if agreed else SURELY_TYPICAL) else None


def steadied(rows: Tensor, labels: Tensor, known: int, before: Tensor, fresh: Tensor) -> Tensor:
    """Each image's category, numbered as in `before`, where the known classes come first and -1 is a new image."""
    choices, free = torch.where(labels < 0, before, labels), labels < 0
    for category in before[~free & (before >= known)].unique().tolist():
        members = before == category
        if (name := _name(rows[members], labels[members], known, fresh[members])) is not None:
            choices[members & free] = name
    if (new := choices < 0).any():
        choices[new] = choices[~new][search(rows[new], rows[~new], 1)[:, 0]]
    if free.all():
        return choices

    # An image moves if its nearest label is a correction, the fresh survey agrees, and the distances clearly do.
    witness = (~free).nonzero()[:, 0][search(rows, rows[~free], 1)[:, 0]]
    proposed = free & (labels[witness] != before[witness]) & (labels[witness] == fresh) & (fresh != choices)

    def distance(members: Tensor, groups: Tensor, own: int) -> Tensor:
        """From each proposed image, to the other `members` of its group, on average."""
        count = int(choices.max()) + 1
        sums, sizes = sums_by(groups[members], rows[members], count), groups[members].bincount(minlength=count)
        products = (rows[proposed] * sums[groups[proposed]]).sum(dim=1)
        return 1 - (products - own) / (sizes[groups[proposed]] - own).clamp_min(1)

    goes, stays = distance(fresh < known, fresh, 1), distance(~proposed, choices, 0)
    moved = proposed.masked_scatter(proposed, goes < (1 - MARGIN) * stays)
    return torch.where(moved, fresh, choices)
