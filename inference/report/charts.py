"""The numbers behind the map, the count curve and the heat maps. `report.js` draws the first and the last."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import from_numpy

from ...data.taxonomy import Taxonomy
from ...methods.method import LEVELS
from ...methods.survey.mixing import unit
from ..naming import level_names, matched_order
from .layout import layout
from .subject import Subject

MOST_ROWS = 200  # of a heat map, and twice as many columns
MOST_LEVELS = 12


def _colourings(subject: Subject, tree: Taxonomy) -> Iterator[tuple[str, list[str]]]:
    assigned, split, names = subject.assigned, subject.split, subject.description.categories
    categories, known = assigned.answers.category[assigned.mapped].tolist(), len(subject.description.known)
    yield "Category", [names[category] for category in categories]
    yield "Known or new", ["new" if category >= known else "known" for category in categories]
    nodes = np.array([tree.index[names[category]] for category in categories])
    for depth in range(1, min(MOST_LEVELS, max(tree.depths[node] for node in nodes))):
        yield f"Level {depth} of the tree", [tree.names[node] for node in tree.paths[nodes, depth]]
    if assigned.subgroups:
        pairs = zip(assigned.subgroup[assigned.mapped].tolist(), categories, strict=True)
        yield "Subgroup", [assigned.subgroups[fine][1] if fine >= 0 else names[category] for fine, category in pairs]
    if len(split.scored):
        truth = dict(zip(split.scored.tolist(), split.truth.tolist(), strict=True))
        ids = assigned.ids[assigned.mapped].tolist()
        yield "True class", [split.classes[truth[image]] if image in truth else "(not scored)" for image in ids]


def photo_map(subject: Subject, tree: Taxonomy) -> dict[str, Any]:
    levels = []
    for title, values in _colourings(subject, tree):
        names, numbers = np.unique(values, return_inverse=True)
        levels.append({"title": title, "names": names.tolist(), "of": numbers.tolist()})
    assigned = subject.assigned
    points = layout(subject).tolist()
    return {"points": points, "categories": assigned.answers.category[assigned.mapped].tolist(), "levels": levels}


def count_curve(estimate: Mapping[str, Any], used: int) -> list[dict[str, Any]]:
    """Bars, for the counts around the likely ones."""
    (low, high), tallest = estimate["range"], max(share for _, share in estimate["curve"])
    margin = max(6, high - low)
    bars = [(k, share) for k, share in estimate["curve"] if min(low, used) - margin <= k <= max(high, used) + margin]
    every = -(-len(bars) // 10)
    return [
        {"count": k, "share": share, "height": 100 * share / tallest, "named": place % every == 0}
        for place, (k, share) in enumerate(bars)
    ]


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


def affinities(subject: Subject, tree: Taxonomy) -> Iterator[dict[str, Any]]:
    """Of a model with no levels of its own, the categories' centres stand in, with those of their parents."""
    names, tallies = np.array(subject.description.categories), subject.tallies
    levels = {level: from_numpy(tallies[key]) for level in LEVELS if (key := f"affinity_{level}") in tallies}
    groups, subgroups = level_names(names.tolist(), levels)
    if (table := tallies.get("affinity_coarse")) is not None:
        named = {c: g for c, g in zip(table.argmax(axis=1).tolist(), groups, strict=True) if g.startswith("group-")}
        columns = [named.get(column, f"coarse {column + 1}") for column in range(table.shape[1])]
    else:
        parents, of = np.unique([tree.parents[tree.index[name]] for name in names], return_inverse=True)
        centres, sums = unit(subject.assigned.centroids), np.zeros((len(parents), subject.assigned.centroids.shape[1]))
        np.add.at(sums, of, centres)
        table, columns = centres @ unit(sums).T, [tree.names[parent] for parent in parents]
    order, used = np.lexsort((table.argmax(axis=1), ~table.any(axis=1))), np.flatnonzero(table.any(axis=0))
    if len(used) > 1:
        note = "A dark cell means that the category on its left looks like the broader group above it."
        yield _heat(
            "Categories and groups", note, table[order][:, used], names[order].tolist(), [columns[n] for n in used]
        )
    if (table := tallies.get("affinity_fine")) is not None and table.any():
        used = np.flatnonzero(table.any(axis=0))
        used = used[table[order][:, used].argmax(axis=0).argsort(kind="stable")]
        columns = [subgroups[fine][1] if fine in subgroups else f"fine {fine + 1}" for fine in used.tolist()]
        note = "Subgroups are a category's looks. A row that is dark under another's is easily confused with it."
        yield _heat("Categories and subgroups", note, table[order][:, used], names[order].tolist(), columns)


def confusion(subject: Subject) -> dict[str, Any]:
    table, names = subject.tallies["images_target"], subject.description.categories
    order = matched_order(table)
    note = "Each row is a true class, the known ones first. Columns are categories, in the order of the best match."
    return _heat(
        "Confusion matrix", note, table[:, order], subject.tallies["classes"].tolist(), [names[n] for n in order]
    )
