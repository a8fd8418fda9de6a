"""Names for new categories, and the taxonomy that a model's own levels make."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING

import numpy as np

from ..data.ids import Ids

if TYPE_CHECKING:
    from torch import Tensor

Edges = list[tuple[str, str]]


def is_unnamed(name: str) -> bool:
    """Return whether a category is new: it is until someone names it, even if it has labelled photos."""
    return re.fullmatch(r"(novel|new)-\d+", name) is not None


def novel_names(how_many: int, taken: Collection[str], retired: Iterable[str] = ()) -> list[str]:
    """`novel-001` and on. The number of a `retired` name is never given again, nor any before it."""
    first = 1 + max((int(found[1]) for name in retired if (found := re.fullmatch(r"novel-(\d+)", name))), default=0)
    return list(islice((name for n in count(first) if (name := f"novel-{n:03d}") not in taken), how_many))


def inherited_names(now: Ids, before: Ids, names: Sequence[str], how_many: int) -> dict[int, str]:
    """For images whose new categories are `now` and were `before`: the names that go on, by category.

    A name goes on where the two share most of the images of either.
    """
    from scipy.optimize import linear_sum_assignment  # This takes half a second to import.

    shared = np.zeros((how_many, len(names)))
    both = (now >= 0) & (before >= 0)
    np.add.at(shared, (now[both], before[both]), 1)
    return {
        int(row): names[column]
        for row, column in zip(*linear_sum_assignment(shared, maximize=True), strict=True)
        if 2 * shared[row, column] > min((now == row).sum(), (before == column).sum())
    }


def matched_order(confusion: np.ndarray) -> Ids:
    """The categories of (true class, category) counts, in the order of the classes that they best match."""
    from scipy.optimize import linear_sum_assignment

    _, matches = linear_sum_assignment(confusion, maximize=True)
    return np.concatenate([matches, np.setdiff1d(np.arange(confusion.shape[1]), matches)])


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def level_names(
    categories: Sequence[str], affinities: Mapping[str, "Tensor"]
) -> tuple[list[str], dict[int, tuple[int, str]]]:
    """Each category's group or the root, and by fine prototype the category and name of each subgroup.

    A prototype belongs to the one it is most alike on the next level, if it is at all. An only child makes no node.
    """
    taken, root = set(categories), _unused("root", categories)
    groups, subgroups = [root] * len(categories), dict[int, tuple[int, str]]()
    if "coarse" in affinities:
        strengths, best = affinities["coarse"].max(dim=1)
        chosen = best.masked_fill(strengths <= 0, -1).tolist()
        shared = (group for group, size in Counter(chosen).items() if group >= 0 and 1 < size < len(chosen))
        names = {group: _unused(f"group-{number}", taken) for number, group in enumerate(shared, 1)}
        groups = [names.get(group, root) for group in chosen]
    if "fine" in affinities:
        strengths, owners = affinities["fine"].max(dim=0)
        for category, name in enumerate(categories):
            if len(own := ((owners == category) & (strengths > 0)).nonzero()[:, 0].tolist()) > 1:
                subgroups |= {fine: (category, _unused(f"{name}.{n}", taken)) for n, fine in enumerate(own, 1)}
    return groups, subgroups


def learned_taxonomy(categories: Sequence[str], affinities: Mapping[str, "Tensor"]) -> Edges:
    groups, subgroups = level_names(categories, affinities)
    root = _unused("root", categories)
    return [
        *((root, group) for group in dict.fromkeys(groups) if group != root),
        *zip(groups, categories, strict=True),
        *((categories[category], name) for category, name in subgroups.values()),
    ]
