"""Corrections move the images that they say something about, and no others.

A fresh survey with more labels draws every border anew, and some right answers would turn wrong by chance.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import search
from .metric import sums_by
from .mixture import neighbours_vote, temperature

# The least mean rank, from 0 to 1, of the images that name a category: if the fresh survey names it too, and if not.
TYPICAL, SURELY_TYPICAL = 0.1, 0.35
MANY = 8  # labels, which can name a category even if the fresh survey finds the rest of it new
INERTIA = 2.0  # log-odds in favour of the category that an image is in
SURE = 0.95  # the chance of another class, from which an image moves there
_ROUNDS = 5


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


def _contest(rows: Tensor, neighbours: Tensor, labels: Tensor, before: Tensor, choices: Tensor) -> Tensor:
    """Each image's chances, when the classes that have a label in its earlier category compete for it."""
    free, present, warmth = labels < 0, F.one_hot(choices).float(), temperature(rows, labels)
    named_in = sums_by(before[~free] + 1, present[~free], int(before.max()) + 2) > 0
    bias = torch.where(named_in[before + 1], 0, -torch.inf).where(present == 0, INERTIA)
    anchors = present * (~free[:, None] | (present[~free].sum(dim=0) == 0))  # all of a category that has no label
    to_anchors = rows @ (anchors.T @ rows / anchors.sum(dim=0).clamp_min(1)[:, None]).T
    logits, vote = to_anchors / warmth, neighbours_vote(rows, neighbours, warmth)
    for _ in range(_ROUNDS):
        chances = torch.where(free[:, None], (logits + bias).softmax(dim=1), present)
        sums, sizes, selves = chances.T @ rows, chances.sum(dim=0), chances.square().sum(dim=0)
        # The mean cosine with a category's other members, over the root of theirs with each other, is the cosine with
        # its true centre. Unlike that with the members' mean, it does not favour large categories.
        cohesion = (sums.square().sum(dim=1) - selves + 1.8) / (sizes.square() - selves + 3)
        to_centres = (rows @ sums.T - chances) / (sizes - chances).clamp_min(1e-3) / cohesion.clamp_min(0.05).sqrt()
        logits = to_centres.lerp(to_anchors, 0.25) / warmth + vote(chances) + 0.5 * (sizes + 0.5).log()
    return (logits + bias).softmax(dim=1)


def steadied(rows: Tensor, neighbours: Tensor, labels: Tensor, known: int, before: Tensor, fresh: Tensor) -> Tensor:
    """Each image's category, numbered as in `before`, where the known classes come first and -1 is a new image.

    An image moves only if a corrected class surely wins it, and the `fresh` survey agrees.
    """
    choices, free = torch.where(labels < 0, before, labels), labels < 0
    for category in before[~free & (before >= known)].unique().tolist():
        members = before == category
        if (name := _name(rows[members], labels[members], known, fresh[members])) is not None:
            choices[members & free] = name
    if (new := choices < 0).any():
        choices[new] = choices[~new][search(rows[new], rows[~new], 1)[:, 0]]
    if free.all():
        return choices
    chance, winner = _contest(rows, neighbours, labels, before, choices).max(dim=1)
    return torch.where(free & (chance > SURE) & (winner == fresh), winner, choices)
