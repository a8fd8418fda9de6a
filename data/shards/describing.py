"""What packing and indexing in place have in common: choosing the classes, and writing the index and the paths."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...console import progress, warn
from ...errors import TaxoscopeError
from ..ids import UNLABELLED, Ids
from ..sources.classes import choose_classes
from ..sources.source import Source
from ..taxonomy import Taxonomy
from .manifest import StoredFile
from .opening import report_unreadable

_PATHS = 2**14  # written between two signs of progress


def _own_tree(source: Source, classes: list[str]) -> Taxonomy | None:
    if not source.edges:
        return None
    tree = Taxonomy(source.edges, "It").spelled_as(classes)
    try:
        tree.ending_at(classes)
    except TaxoscopeError as error:
        warn(f"the shards' tree is left out. {error}")
        return None
    return tree


def classes_and_tree(source: Source, listed: Path | None, tree: Taxonomy | None) -> tuple[list[str], Taxonomy | None]:
    """Renumber the source's labels, as `choose_classes` does. Without a given tree, the source's own is used."""
    classes = choose_classes(source, listed)
    tree = tree.spelled_as(classes) if tree else _own_tree(source, classes)
    if tree:
        tree.ending_at(classes)  # refuses a class that is not a leaf
    return classes, tree


def leave_out_unreadable(
    source: Source, images: Ids, found: Mapping[int, str], skip_bad: bool, record: object, remedy: str | None = None
) -> tuple[Ids, dict[str, str]]:
    """Report those of `images` that the source knows to be bad, or that were `found` to be. Return the rest too."""
    problems, skipped = {**found, **source.problems}, dict[str, str]()
    is_bad = np.isin(images, list(problems))
    for image in images[is_bad].tolist():
        path, container = source.item(image).path, source.container_of(image)
        name = f"{container}/{path}" if path in skipped else path  # keys may start again in every tar
        skipped[name] = f"{problems[image]} (in {container})" if container else problems[image]
    report_unreadable(skipped, len(images), skip_bad, record, remedy)
    return images[~is_bad], dict(sorted(skipped.items()))


def _warn_of_conflicts(index: np.ndarray, path_of: Callable[[int], str], classes: list[str]) -> None:
    labelled = np.flatnonzero(index["label"] != UNLABELLED)
    order = labelled[index["digest"][labelled].argsort()]
    same = np.flatnonzero((np.diff(index["digest"][order]) == 0) & (np.diff(index["label"][order]) != 0))
    pairs = sorted(
        " and ".join(sorted(f"{path_of(image)} ({classes[index['label'][image]]})" for image in order[at : at + 2]))
        for at in same[:20]
    )
    if pairs:
        warn(f"{len(same):,} pairs of identical images have different labels:" + "".join(f"\n  {p}" for p in pairs))


def describe(
    folder: Path,
    source: Source,
    images: Ids,
    index: np.ndarray,
    classes: list[str],
    tree: Taxonomy | None,
    longest_side: int,
    skipped: dict[str, str],
) -> dict[str, Any]:
    """Write the index, whose rows are `images`, and their paths. Return the fields that every manifest has."""
    np.save(folder / "index.npy", index, allow_pickle=False)
    with (folder / "paths.jsonl").open("w") as file, progress("Writing the index", len(images)) as show:
        for start in range(0, len(images), _PATHS):
            part = images[start : start + _PATHS].tolist()
            file.writelines(json.dumps(source.item(image).path) + "\n" for image in part)
            show(start + len(part), "")
    _warn_of_conflicts(index, lambda image: source.item(images[image]).path, classes)
    test = int(source.held_out[images].sum())
    return {
        "classes": classes,
        "counts": {"train": len(images) - test, "test": test},
        "longest_side": longest_side,
        "index": StoredFile.of(folder / "index.npy"),
        "paths": StoredFile.of(folder / "paths.jsonl"),
        "taxonomy": tree.edges if tree else None,
        "skipped": skipped,
        "levels": dict(source.levels),
    }
