"""One pass of a model over packed images, which gathers all that the assignments and the report need."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.faults import Faults
from ..data.ids import UNLABELLED, Ids
from ..data.loading.loader import Loader
from ..data.loading.pixels import upload
from ..kernels.collectives import Ranks
from ..methods.method import TEMPERATURE, Classifier
from .answers import Answerer, Answers
from .naming import level_names
from .rows import ALTERNATIVES
from .stored import Description

MAPPED = 1500  # images whose features are kept


class Assigned(NamedTuple):
    """Arrays follow `ids`, which are sorted."""

    ids: Ids
    answers: Answers
    labelled: np.ndarray  # whether the answer is a given label
    strength: np.ndarray  # the category's own score, which tells typical images apart after confidence is 1
    subgroup: np.ndarray  # the best of its category's own, or -1
    subgroups: dict[int, tuple[int, str]]  # their categories and names
    centroids: np.ndarray  # by category, summed
    mapped: Ids  # places in `ids`
    features: np.ndarray  # of those
    space: str | None  # names the frozen features that they are made from, if they are
    faults: Faults | None
    ranked: np.ndarray  # (images, alternatives): the likeliest categories
    chances: np.ndarray  # of those


@torch.no_grad()
def assign_images(
    classifier: Classifier,
    answerer: Answerer,
    loader: Loader,
    ids: Ids,
    ranks: Ranks,
    faults: Faults | None,
) -> Assigned:
    """A given label is never overruled: it is the answer, with a confidence of 1. `faults` follow `ids`."""
    device, given = loader.device, loader.pools.labels
    blank = classifier(loader.blank())
    _, subgroups = level_names(answerer.categories, classifier.affinities())
    owners = torch.tensor([subgroups.get(n, (-1, ""))[0] for n in range(blank.get("fine", blank["target"]).shape[1])])
    mapped = np.sort(loader.shards.index["digest"][ids].argsort(kind="stable")[:MAPPED])
    slots = np.full(len(ids), len(mapped))  # the last slot takes the features that are not kept
    slots[mapped] = np.arange(len(mapped))

    likeliest = min(ALTERNATIVES, len(answerer.nodes))

    # Each rank fills in its own images, so the sum over ranks is everyone's.
    table, width = torch.zeros(len(ids), 6 + 2 * likeliest, device=device), blank["features"].shape[1]
    centroids, features = (torch.zeros(rows, width, device=device) for rows in (len(answerer.nodes), len(mapped) + 1))
    for chunk, views in loader.scan(ids, ("centre",), "assigning", 1024 if loader.cached else None):
        scores, places, labels = classifier(views[0]), ids.searchsorted(chunk), upload(given[chunk], device)
        probabilities = (scores["target"] / TEMPERATURE).softmax(dim=1)
        category, _, node, unfamiliar = answerer(scores)
        if faults and answerer.known:  # or junk could outnumber a small new category's own images
            junk = upload(faults.quality[places] != "", device) & (category >= answerer.known)
            category = torch.where(junk, scores["target"][:, : answerer.known].argmax(dim=1), category)
            node = node.masked_fill(junk, 0)
        confidence = probabilities.gather(1, category[:, None])[:, 0]
        category, confidence = torch.where(labels < 0, category, labels), torch.where(labels < 0, confidence, 1)
        node = torch.where(labels < 0, node, upload(answerer.nodes, device)[category])
        own: Tensor = owners.to(device) == category[:, None]
        subgroup = torch.where(own.any(dim=1), torch.where(own, scores.get("fine", 0.0), -2).argmax(dim=1), -1)
        strength = scores["target"].gather(1, category[:, None])[:, 0]
        table[upload(places, device)] = torch.column_stack(
            [category, confidence, node, strength, subgroup, unfamiliar, *probabilities.topk(likeliest, dim=1)]
        )
        centroids.index_add_(0, category, scores["features"])
        features[upload(slots[places], device)] = scores["features"]
    columns, summed, kept = (ranks.sum(part).cpu().numpy() for part in (table.T, centroids, features[:-1]))
    answers = Answers(columns[0].astype(np.int32), columns[1], columns[2].astype(np.int32), columns[5].astype(np.int8))
    if faults:
        answers = answers.shared_by_copies(np.where(given[ids] < 0, faults.copy_of, -1))
    space = loader.cached.name if loader.cached and loader.blank().dim() == 2 else None
    groups = columns[4].astype(int), subgroups
    alternatives = columns[6 + likeliest :].T.astype(np.int32), columns[6 : 6 + likeliest].T.astype(np.float16)
    return Assigned(
        ids, answers, given[ids] >= 0, columns[3], *groups, summed, mapped, kept, space, faults, *alternatives
    )


def guess_all(
    classifier: Classifier, description: Description, loader: Loader, ranks: Ranks, faults: Faults
) -> Assigned:
    """Return the model's own answer for every image of the loader's shards, as if none had a label."""
    blind = replace(loader, pools=replace(loader.pools, labels=np.full_like(loader.pools.labels, UNLABELLED)))
    return assign_images(classifier, Answerer(description), blind, np.arange(len(loader.shards.index)), ranks, faults)
