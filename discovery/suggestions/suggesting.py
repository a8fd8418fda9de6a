"""A round's suggestions: from a few typical photos of each category to names, and to places in the tree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...console import say, warn
from ...data.ids import Ids
from ...data.shards import Shards
from ...data.taxonomy import Taxonomy
from ...inference.naming import is_unnamed
from ...methods.clustering.graph import sums_by
from ...methods.clustering.model import Head, Memory
from ...methods.clustering.placement import deepest_likely, lineages
from ...methods.clustering.tuning import TUNING
from .encoder import Encoder, prompt
from .matching import LEAST_NAMED, ancestry_by_text, check_on_known, homes_of, name_chances

PHOTOS, CHECKED, SUGGESTED = 4, 12, 3  # of a category; known classes; names for a category
LEAST_SCORE = 0.01  # of a second or third name
PLACING = TUNING._replace(placed=0.85)


class FoundCategories(NamedTuple):
    """What a clustering has found."""

    names: Sequence[str]  # the known classes first
    known: int
    shards: Shards
    ids: Ids  # of the memory's images
    head: Head
    memory: Memory
    tree: Taxonomy | None  # the known leaves and every internal node
    ancestry: Tensor  # (categories, nodes)


class Suggestions(NamedTuple):
    rows: list[tuple[str, str, str, float]]  # a category, a name, its parent or "", and the chance that it is right
    parents: list[str]  # of the categories after the known ones, in a given tree
    ancestry: list[list[float]]  # of those


def _embedded(encoder: Encoder, found: FoundCategories, categories: list[int]) -> Tensor:
    """Return the mean embedding of the photos that are nearest to each category's centre."""
    chosen = []
    for category in categories:
        members = (found.memory.categories == category).nonzero()[:, 0]
        order = (found.memory.rows[members].float() @ -found.head.prototypes[category]).argsort(stable=True)
        chosen.append(found.ids[members[order[:PHOTOS]].numpy()])
    owners = torch.arange(len(chosen)).repeat_interleave(torch.tensor(list(map(len, chosen))))
    return F.normalize(sums_by(owners, encoder.photos(found.shards, np.concatenate(chosen)), len(chosen)))


def _ancestry(
    encoder: Encoder, found: FoundCategories, categories: list[int], photos: Tensor, chances: Tensor, parents: list[str]
) -> Tensor:
    """A likely name that has a parent in the tree decides. Where none has, the tree's own names are the evidence."""
    tree, known = found.tree, found.names[: found.known]
    assert tree
    ancestry, placed = found.ancestry.clone(), [n for n, parent in enumerate(parents) if parent in tree.index]
    if placed:
        nodes = torch.tensor([tree.index[parents[n]] for n in placed])
        homes, places = nodes.unique(return_inverse=True)
        by_home = sums_by(places, chances[:, placed].T, len(homes)).T
        by_text = by_home @ lineages(tree, [tree.names[home] for home in homes]).float()
        ancestry[categories] = by_text + (1 - by_home.sum(dim=1, keepdim=True)) * ancestry[categories]
    else:
        names = [*known, *homes_of(tree, known)]
        ancestry[categories] = ancestry_by_text(
            photos, tree, known, dict(zip(names, encoder.names(names), strict=True))
        )
    return ancestry[found.known :]


def suggest(encoder: Encoder, found: FoundCategories, candidates: Mapping[str, str]) -> Suggestions:
    """Choose among the `candidates`, which map to their parents or "", if the model can name the known classes."""
    sizes, nothing = found.memory.categories.bincount(minlength=len(found.names)), Suggestions([], [], [])
    if not (new := [n for n, name in enumerate(found.names) if is_unnamed(name) and sizes[n]]):
        return nothing
    named = [n for n in range(found.known) if not is_unnamed(found.names[n])]
    checked = sorted(named, key=lambda n: -sizes[n])[:CHECKED]
    # A name of the list that is a class's takes that class's spelling. A class that the list lacks only competes.
    spelling = {prompt(found.names[n]).casefold(): found.names[n] for n in named}
    parents = {spelling.get(prompt(name).casefold(), name): parent for name, parent in candidates.items()}
    names = list(dict.fromkeys([*parents, *(found.names[n] for n in named)]))
    photos = _embedded(encoder, found, [*checked, *new])
    cosines = photos @ encoder.names(names).T

    own = torch.tensor([names.index(found.names[n]) for n in checked], dtype=torch.long)
    check = check_on_known(cosines[: len(checked)], own)
    if check.named < LEAST_NAMED * len(checked):
        warn(
            f"the image-text model names only {check.named} of {len(checked)} of your own classes rightly, so no name "
            "is suggested. Give your classes plain names, or set method.text_model to a model for such photos."
        )
        return nothing
    if not checked:
        warn("no class has a name yet, so the suggested names could not be checked. Look before you accept one.")
    chances = name_chances(cosines, check.threshold)
    chances = (chances * (chances.argmax(dim=1, keepdim=True) < len(parents)))[:, : len(parents)]
    rows = []
    for category, scores in zip(new, chances[len(checked) :], strict=True):
        for rank, (score, name) in enumerate(zip(*scores.topk(min(SUGGESTED, len(scores))), strict=True)):
            if score > LEAST_SCORE * bool(rank):
                rows.append((found.names[category], names[name], parents[names[name]], float(score)))
    say(f"Suggested a name for {len({row[0] for row in rows})} of {len(new)} new categories.")
    if not found.tree:
        return Suggestions(rows, [], [])
    ancestry = _ancestry(encoder, found, [*checked, *new], photos, chances, list(parents.values()))
    return Suggestions(rows, deepest_likely(found.tree, ancestry, PLACING), ancestry.tolist())
