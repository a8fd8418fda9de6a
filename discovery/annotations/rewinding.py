"""Undoing what a round has used, where photos have come or gone since the round before it."""

from dataclasses import replace

import numpy as np

from ...inference.rows import CONFIDENT
from .round import Round


def rewound(newest: Round, earlier: Round) -> Round:
    """Return the `newest` round's photos, each with its answer in the `earlier` one if it was there.

    The categories are the newest model's, followed by those that only the earlier had. A photo that has come since
    keeps its category, unless that owes its photos to one earlier category and is no class of a folder.
    """
    model, old, ids, names = newest.model, earlier.model, list(newest.ids), list(newest.names)
    edges, places = model.edges.tolist(), []
    for id, name in zip(earlier.ids, earlier.names, strict=True):
        if id not in ids and name not in names:
            parent = earlier.tree.names[earlier.tree.parents[earlier.tree.index[name]]]
            inner = parent in newest.tree.index and parent not in names
            edges += [[parent if inner else newest.tree.names[0], name]] * (name not in newest.tree.index)
            ids, names = [*ids, id], [*names, name]
        places.append(ids.index(id) if id in ids else names.index(name))
    contents, became = newest.inputs.contents, np.array(places)
    shared = np.flatnonzero([content in earlier.images for content in contents])
    then = np.array([earlier.images[contents[image]][0] for image in shared], int)

    heirs = np.arange(len(ids))
    for number in set(range(len(newest.ids))) - set(places):
        members = model.category == number
        if 2 * members[shared].sum() > members.sum() and ids[number] not in newest.inputs.own:
            heirs[number] = np.bincount(became[old.category[then[members[shared]]]]).argmax()
    width = min(model.ranked.shape[1], old.ranked.shape[1])
    category, ranked = heirs[model.category], heirs[model.ranked[:, :width]]
    confidence, chances = model.confidence.copy(), model.chances[:, :width].copy()
    category[shared], ranked[shared] = became[old.category[then]], became[old.ranked[then, :width]]
    confidence[shared], chances[shared] = old.confidence[then], old.chances[then, :width]
    answers = model._replace(
        ids=np.array(ids),
        names=np.array(names),
        placed=np.pad(model.placed, (0, len(ids) - len(model.ids)), constant_values=np.nan),
        edges=np.array(edges),
        category=category,
        confidence=confidence,
        ranked=ranked,
        chances=chances,
    )
    round = replace(newest, model=answers, heirs=heirs[: len(newest.ids)])
    nodes = [round.tree.index[newest.tree.names[node]] for node in model.node.tolist()]
    leaves = np.array([round.tree.index[name] for name in names])[category]
    node = np.where(category == model.category, nodes, leaves * (confidence > CONFIDENT))
    return replace(round, model=answers._replace(node=node))
