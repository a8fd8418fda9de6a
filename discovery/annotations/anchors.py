"""The typical photos by which a round keeps a category that a person has named, merged, moved or added to.

The clustering takes them as labels, since it knows a category only by its photos. They stay the model's guesses.
"""

import numpy as np

from ...inference.naming import is_unnamed
from .replay import Assignments

ANCHORS = 10  # photos of a category
ENOUGH_LABELS = 3  # among a category's own photos, which then hold it in place without anchors


def choose_anchors(current: Assignments, present: set[str]) -> dict[str, str]:
    """Return the category of each anchor, by its content. Anchors last for as long as they are `present`."""
    round, said, contents = current.round, current.said, current.round.inputs.contents
    declared = {said.name(id) for id in (*said.names, *said.moves, *said.labels.values(), *said.folders.values())}
    split = {said.name(id) for id, number in said.splits.items() if number > said.position(round.number)}
    free = ~current.labelled & round.sound & np.array([content in present for content in contents])
    free[list(current.rejected)] = False
    anchors = {
        contents[image]: id
        for image, id in round.inputs.anchors.items()
        if free[image] and said.name(id) in declared - split
    }
    held, anchored = set(anchors.values()), set(round.inputs.anchors.values())
    for category, (id, issued) in enumerate(zip(round.ids, round.names, strict=True)):
        unheld = id in anchored or (is_unnamed(issued) and issued not in round.inputs.ids)
        if unheld and id not in held and said.name(id) in declared - split:
            own = round.model.category == category
            if (own & current.labelled & (current.category == current.became[category])).sum() < ENOUGH_LABELS:
                members = np.flatnonzero(own & free)
                surest = members[(-round.model.confidence[members]).argsort(kind="stable")]
                anchors |= {contents[image]: id for image in surest[: min(ANCHORS, len(surest) // 2 + 1)]}
    return anchors
