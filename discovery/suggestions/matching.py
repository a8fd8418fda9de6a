"""From embeddings to suggested names and places. All rows have unit length."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.taxonomy import Taxonomy
from ...methods.clustering.placement import lineages

SHARPNESS = 100  # turns cosines into logits, about as CLIP and SigLIP learned to
LEAST_NAMED = 0.6  # The share of the user's own classes that the model must name.
TOWARDS_RIGHT = 0.35  # "None of these" lies this far from the best wrong name's usual cosine to the right name's.
CLEAR = 0.03  # The cosine by which a name stands out from those behind it.
GROUP_SHARPNESS, MEMBER_WEIGHT = 2.2, 0.3


class Check(NamedTuple):
    named: int  # of the known classes
    threshold: float  # The cosine of the answer "none of these".


def check_on_known(cosines: Tensor, own: Tensor) -> Check:
    """`cosines` are (known classes, names), and `own` is the column of each one's name.

    A list may have synonyms. So a class counts as named if its name is among the first three, and before those of the
    other classes. In a short list, where chance does that too, the name must also be well ahead of the next one.
    """
    if not len(own) or cosines.shape[1] < 2:
        return Check(len(own), -1.0)
    right, wrong = cosines.gather(1, own[:, None]), cosines.scatter(1, own[:, None], -1.0)
    ahead, behind = (wrong > right).sum(dim=1), wrong.masked_fill(wrong > right, -1.0).amax(dim=1)
    named = (ahead < 3) & ((ahead < max(1, cosines.shape[1] // 20)) | ((behind > -1) & (right[:, 0] - behind > CLEAR)))
    named &= (wrong[:, own] <= right).all(dim=1)
    between = wrong.amax(dim=1).median().lerp(right.median(), TOWARDS_RIGHT)
    return Check(int(named.sum()), float(between.minimum(right.quantile(0.1))))


def name_chances(cosines: Tensor, threshold: float) -> Tensor:
    """Return the (categories, names) probabilities, which leave the rest to "none of these", or 0 if that wins."""
    chances = (SHARPNESS * F.pad(cosines, (0, 1), value=threshold)).softmax(dim=1)[:, :-1]
    return chances * (cosines.amax(dim=1, keepdim=True) > threshold)


def homes_of(tree: Taxonomy, known: Sequence[str]) -> dict[str, list[str]]:
    """Return the nodes that hold classes or could, each with its known ones."""
    homes = {leaf: list[str]() for leaf in tree.leaves if leaf not in known}
    for name in known:
        homes.setdefault(tree.names[tree.parents[tree.index[name]]], []).append(name)
    return homes


def ancestry_by_text(photos: Tensor, tree: Taxonomy, known: Sequence[str], texts: Mapping[str, Tensor]) -> Tensor:
    """Return (categories, nodes): the chance that a category lies under each node, by the names in the tree.

    A node is known by its own name and those of its classes. Photos and names are each taken about their own mean,
    since the two lie far apart in these models.
    """
    homes = homes_of(tree, known)
    groups, classes = (torch.stack([texts[name] for name in names]) for names in (homes, [*known, *homes]))
    members = dict(zip(known, F.normalize(classes - classes.mean(dim=0)), strict=False))
    vectors = F.normalize(groups - groups.mean(dim=0))
    for vector, own in zip(vectors, homes.values(), strict=True):
        vector += MEMBER_WEIGHT * sum(members[name] for name in own) / max(1, len(own)) ** 0.5
    scores = (photos - photos.mean(dim=0)) @ F.normalize(vectors).T
    chances = (GROUP_SHARPNESS * scores / scores.std(correction=0).clamp_min(1e-6)).softmax(dim=1)
    return chances @ lineages(tree, list(homes)).float()
