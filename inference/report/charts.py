"""The numbers behind the map, the count curve and the heat maps. `report.js` draws the first and the last."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...data.taxonomy import Taxonomy
from ..mixed import unit
from ..naming import matched_order
from .layout import layout
from .subject import Subject

MOST_ROWS = 200  # of a heat map, and twice as many columns
MOST_LEVELS = 12
BY_KIND = "Known or new"
MOST_TICKS = 14  # under the count curve


def _colourings(subject: Subject, tree: Taxonomy) -> Iterator[tuple[str, list[str]]]:
    assigned, split, names = subject.assigned, subject.split, subject.description.categories
    categories, known = assigned.answers.category[assigned.mapped].tolist(), len(subject.description.known)
    yield "Category", [names[category] for category in categories]
    yield BY_KIND, ["new" if category >= known else "known" for category in categories]
    nodes = np.array([tree.index[names[category]] for category in categories])
    for depth in range(1, min(MOST_LEVELS, max(tree.depths[node] for node in nodes))):
        yield f"Level {depth} of the tree", [tree.names[node] for node in tree.paths[nodes, depth]]
    if subgroups := _subgroups(subject, tree):
        pairs = zip(assigned.subgroup[assigned.mapped].tolist(), categories, strict=True)
        yield "Subgroup", [subgroups[fine][1] if fine in subgroups else names[category] for fine, category in pairs]
    if len(split.scored):
        truth = dict(zip(split.scored.tolist(), split.truth.tolist(), strict=True))
        ids = assigned.ids[assigned.mapped].tolist()
        yield "True class", [split.classes[truth[image]] if image in truth else "(not scored)" for image in ids]


def photo_map(subject: Subject, tree: Taxonomy) -> dict[str, Any]:
    levels = []
    for title, values in _colourings(subject, tree):
        names, numbers = np.unique(values, return_inverse=True)
        levels.append({"title": title, "names": names.tolist(), "of": numbers.tolist(), "byKind": title == BY_KIND})
    assigned = subject.assigned
    return {
        "points": layout(subject).tolist(),
        "categories": assigned.answers.category[assigned.mapped].tolist(),
        "known": len(subject.description.known),
        "levels": levels,
    }


def count_curve(estimate: Mapping[str, Any], used: int) -> dict[str, Any]:
    """Return a bar for each count around the likely ones and the `used` one, and the likeliest count.

    The curve allows for categories that the clustering missed, so its peak can lie above the count that was found.
    """
    (low, high), shares = estimate["range"], dict(estimate["curve"])
    peak, margin = max(shares, key=lambda count: shares[count]), max(3, (high - low) // 2)
    first, last = min(low, used, peak), max(high, used, peak)
    counts = range(max(first - margin, min(first, *shares)), last + margin + 1)
    every = -(-len(counts) // MOST_TICKS)
    bars = [
        {
            "count": count,
            "share": shares.get(count, 0),
            "kind": "used" if count == used else "likely" if low <= count <= high else "unlikely",
            "named": (count - used) % every == 0,
        }
        for count in counts
    ]
    return {"bars": bars, "peak": peak, "tallest": shares[peak]}


def _heat(title: str, note: str, table: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> dict[str, Any]:
    if len(rows) > MOST_ROWS or len(columns) > 2 * MOST_ROWS:
        note += f" At most the first {MOST_ROWS} rows and {2 * MOST_ROWS} columns are shown."
    values = table[:MOST_ROWS, : 2 * MOST_ROWS]
    return {
        "title": title,
        "note": note,
        "rows": list(rows[:MOST_ROWS]),
        "columns": list(columns[: 2 * MOST_ROWS]),
        "values": (values if values.dtype.kind == "i" else values.astype(float).round(2)).tolist(),
        "unit": "photos" if values.dtype.kind == "i" else "similarity",
    }


def _subgroups(subject: Subject, tree: Taxonomy) -> dict[int, tuple[int, str]]:
    """Return the category and the name of each subgroup that the report's tree shows, by fine prototype."""
    filled = set(np.unique(subject.assigned.subgroup).tolist())
    return {fine: own for fine, own in subject.assigned.subgroups.items() if fine in filled and own[1] in tree.index}


def affinities(subject: Subject, tree: Taxonomy) -> Iterator[dict[str, Any]]:
    """Yield heat maps of cosine similarity. Every row and every column is a node of the report's tree."""
    categories = subject.description.categories
    nodes = np.array([tree.index[name] for name in categories])
    order = np.lexsort(tree.paths[nodes].T[::-1])
    names, centres = [categories[number] for number in order], unit(subject.assigned.centroids)[order]
    parents = np.array(tree.parents)[nodes[order]]
    if len(groups := [parent for parent in dict.fromkeys(parents.tolist()) if parent]) > 1:
        under = np.stack([(tree.paths[nodes[order]] == group).any(axis=1) for group in groups])
        table = centres @ unit(under @ centres).T
        note = (
            "Each row is a category, and each column a group of the tree. A row's own group is usually its most alike."
        )
        yield _heat("Categories and groups", note, table, names, [tree.names[group] for group in groups])
    if (subgroups := _subgroups(subject, tree)) and (fine := subject.tallies.get("affinity_fine")) is not None:
        ranks = order.argsort()
        used = sorted(subgroups, key=lambda number: ranks[subgroups[number][0]])
        note = (
            "Each row is a category, and each column a subgroup of the tree, which is one look of a category. "
            "A category that is like another's subgroup is easily confused with it."
        )
        yield _heat("Categories and subgroups", note, fine[order][:, used], names, [subgroups[n][1] for n in used])
    elif len(names) > 1:
        note = "Rows and columns are the categories, in the order of the tree. Two that are alike are easily confused."
        yield _heat("Categories", note, centres[:MOST_ROWS] @ centres[: 2 * MOST_ROWS].T, names, names)


def confusion(subject: Subject) -> dict[str, Any]:
    table, names = subject.tallies["images_target"], subject.description.categories
    order = matched_order(table)
    note = "Each row is a true class, the known ones first. Columns are categories, in the order of the best match."
    return _heat(
        "Confusion matrix", note, table[:, order], subject.tallies["classes"].tolist(), [names[n] for n in order]
    )
