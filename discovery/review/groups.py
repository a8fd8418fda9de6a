"""Groups of photos to ask about, and how many of each group an answer should put right."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ...data.ids import Ids
from ..annotations.anchors import ANCHORS
from ..annotations.replay import Assignments

# For each term: its weight in the log-odds that the answer puts a photo right, and that the photo must be tapped out.
# `python -m tools.fit_questions` fits them.
WEIGHTS = {
    "constant": (0.15, -0.41),
    "single": (-1.44, 0.0),
    "size": (-0.11, 0.15),
    "loosest": (2.93, 1.69),
    "loose": (-4.89, -0.79),
    "one_rival": (0.72, -0.13),
    "doubt": (0.64, 0.06),
    "rival": (0.08, 0.32),
    "category_doubt": (0.11, 0.09),
    "category_size": (-0.16, -0.19),
    "from_nearest": (0.03, -0.51),
    "from_centre": (-3.18, -0.82),
    "from_typical": (3.98, 0.0),
    "to_other_centre": (1.62, 1.39),
    "to_other_label": (0.49, 0.41),
}
SIZES = (1, 3, 6, 12, 18)  # of a group, all of which is shown
POOL, SEEDS = 3000, 400  # the least sure photos: those that can be in a group, and those that groups are formed around
TAP = 0.3  # the effort of tapping out a photo, where that of an answer is 1


class Groups(NamedTuple):
    """Of one size, and from one category."""

    category: int
    photos: Ids  # (groups, size)
    terms: np.ndarray  # (groups, terms)

    @property
    def worth(self) -> np.ndarray:
        """The photos that each answer is expected to put right, for its effort."""
        size = self.photos.shape[1]
        right, odd = size * expit(self.terms @ np.array(list(WEIGHTS.values()))).T
        return np.asarray(right / (1 + TAP * odd * (size > 1)))


def _distances(current: Assignments, category: int, members: Ids) -> dict[str, np.ndarray]:
    """From each member to what stands for its own category, and for the others."""
    round, rows = current.round, current.round.features[members]
    labelled, labelled_rows = current.labelled_rows
    to_labels, own = 1 - rows @ labelled_rows.T, current.category[labelled] == category
    surest = members[current.confidence[members].argsort(kind="stable")[-min(ANCHORS, len(members) // 2 + 1) :]]
    to_typical = to_labels[:, own] if own.any() else 1 - rows @ round.features[surest].T
    to_centres = 1 - rows @ current.centres.T
    return {
        "centre": to_centres[:, category],
        "other_centre": np.delete(to_centres, category, axis=1).min(axis=1, initial=1),
        "typical": to_typical.mean(axis=1),
        "nearest_typical": to_typical.min(axis=1),
        "other_label": to_labels[:, ~own].min(axis=1, initial=1),
    }


def _groups_in(current: Assignments, category: int, members: Ids, seeds: np.ndarray) -> Iterator[Groups]:
    """Each seed with its nearest, the least sure members, and those that lean most to each other category."""
    rows, chances, usual = current.round.features[members], current.chances(members), current.usual_distance
    chances /= chances.sum(axis=1, keepdims=True).clip(1e-12)
    doubt, chances[:, category] = 1 - chances[:, category], 0
    rival, lean = chances.argmax(axis=1), chances.max(axis=1)
    towards = lean * (0.3 + (rival == np.unique(rival[seeds])[:, None]))
    keys = np.vstack([rows[seeds] @ rows.T + (seeds[:, None] == np.arange(len(members))), lean, doubt, towards])
    ranked = (-keys).argsort(axis=1, kind="stable")
    each = _distances(current, category, members) | {"doubt": doubt, "lean": lean}
    for size in (size for size in SIZES if size <= len(members)):
        places = ranked[:, :size]
        mean = {name: values[places].mean(axis=1).clip(1e-3) for name, values in each.items()}
        apart = (1 - rows[places] @ rows[places].transpose(0, 2, 1)).sum(axis=2).clip(0) / max(1, size - 1) / usual
        terms = {
            "constant": 1,
            "single": size == 1,
            "size": np.log(size),
            "loosest": np.log1p(apart.max(axis=1)),
            "loose": np.log1p(apart.mean(axis=1)),
            "one_rival": (rival[places] == rival[places[:, :1]]).mean(axis=1),
            "doubt": np.log(mean["doubt"] + 0.01),
            "rival": np.log(mean["lean"] + 0.01),
            "category_doubt": np.log(doubt.mean() + 0.01),
            "category_size": np.log(current.sizes[category] / np.median(current.sizes[current.sizes > 0])),
            "from_nearest": np.log1p(mean["nearest_typical"] / usual),
            "from_centre": np.log1p(mean["centre"] / usual),
            "from_typical": np.log1p(mean["typical"] / usual),
            "to_other_centre": np.log(mean["centre"] / mean["other_centre"]).clip(-3, 2),
            "to_other_label": np.log(mean["nearest_typical"] / mean["other_label"]).clip(-2, 2),
        }
        columns = np.broadcast_arrays(*(terms[name] for name in WEIGHTS))
        yield Groups(category, members[places], np.stack(columns, axis=1))


def groups(current: Assignments) -> Iterator[Groups]:
    free = np.flatnonzero(current.round.clustered & current.round.sound & ~current.labelled)
    pool = free[current.confidence[free].argsort(kind="stable")[:POOL]]
    for category in np.unique(current.category[pool[:SEEDS]]).tolist():
        places = np.flatnonzero(current.category[pool] == category)
        yield from _groups_in(current, category, pool[places], np.flatnonzero(places < SEEDS))
