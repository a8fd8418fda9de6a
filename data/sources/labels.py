"""Labels from a table, in place of those of the folders."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ...console import say, warn
from ...errors import TaxoscopeError, some
from ..ids import UNLABELLED
from .camera_traps import Labelled, read_camera_traps
from .columns import ColumnNames, choose_labels, choose_paths, names_both, validation
from .finder import AS_WRITTEN, LEEWAYS, Finder, plain_path
from .label_names import SEVERAL, settle_labels
from .label_tables import Table, open_table
from .source import Source

_LISTED = 20  # rows that match no image
_SAMPLE_BYTES = 2**19  # of a table, from which its columns are chosen
_SAMPLE_ROWS = 20_000  # of a standard, from which the leeway of its paths is chosen
ANY_COLUMNS = ColumnNames()


def _no_match(table: Path, source: Source, root: Path) -> TaxoscopeError:
    return TaxoscopeError(f"No path in {table} matches an image in {root}. Write paths like {source.item(0).path!r}.")


def _from_table(table: Table, names: ColumnNames, find: Finder) -> tuple[Iterator[Labelled], int] | None:
    """Return a table's rows and the leeway of their paths, or None if no column names an image."""
    for stride in dict.fromkeys((1 + table.path.stat().st_size // _SAMPLE_BYTES, 1)):
        sample = [row for _, row in islice(table.rows(), 0, None, stride)]
        if paths := choose_paths(table, sample, find, names.path):
            break
    else:
        return None
    if find(table.columns[paths.columns[-1]], paths.leeway):
        raise TaxoscopeError(
            f"{table.path} has no header row, since its first names an image. Add the line path,label."
        )
    labels, read = choose_labels(table, sample, paths, names.label), [table.columns[n] for n in paths.columns]
    objection = validation(table, sample, [*paths.columns, *labels.columns])
    say(f"Reading paths from {some(read)} of {table.path}, and labels from {labels.described}.")

    def rows() -> Iterator[Labelled]:
        unvalidated = Counter[str]()
        for place, row in table.rows():
            if (label := labels.of(row)) and (reason := objection(row)):
                unvalidated[reason], label = unvalidated[reason] + 1, ""
            yield Labelled(place, (paths.of(row),), label)
        for reason, count in unvalidated.items():
            say(f"{count:,} rows of {table.path} give no label, since their {reason}.")

    return rows(), paths.leeway


def forget_labels(source: Source) -> None:
    source.labels[:], source.names, source.order = UNLABELLED, {}, ()
    source.unlabelled_as, source.layout_doubt = set(), ""


def _keep_other_split(source: Source, mentioned: np.ndarray, by_folder: list[str], table: Path) -> None:
    """A table of one split leaves the other its folders' labels, if the two name the same classes."""
    for split, title in ((~source.held_out, "train"), (source.held_out, "test")):
        if not mentioned[split].any() and (names := {by_folder[image] for image in np.flatnonzero(split)} - {""}):
            if not names.isdisjoint(source.names):
                source.labels[split] = [source.number(by_folder[image]) for image in np.flatnonzero(split)]
                say(f"{table} has no row for the {title} images, so they keep the labels of their folders.")
            elif title == "train":
                raise TaxoscopeError(
                    f"{table} labels only test images, as {some(sorted(source.names))}, and the folders in train are "
                    f"named {some(sorted(names))}. Name the classes alike, or add the train images to the table."
                )


def read_labels(
    source: Source,
    table: Path,
    root: Path,
    names: ColumnNames = ANY_COLUMNS,
    moved: Callable[[Labelled], list[int]] = lambda _: [],
) -> None:
    """Replace the labels by those of the table. `moved` finds the image of a row whose path leads to none."""
    find, leeway = Finder(source, root, table), AS_WRITTEN
    rows = (
        read_camera_traps(table)
        if names == ANY_COLUMNS and table.suffix.casefold() not in (".json", ".jsonl")
        else None
    )
    if rows is None and (opened := open_table(table, partial(names_both, names))):
        if not (found := _from_table(opened, names, find)):
            raise _no_match(table, source, root)
        rows, leeway = found
    else:
        rest = iter(rows or read_camera_traps(table) or ())
        rows = chain(head := list(islice(rest, _SAMPLE_ROWS)), rest)
        fitting = (each for each in LEEWAYS if any(find(path, each) for row in head for path in row.paths))
        leeway = next(fitting, AS_WRITTEN)
    by_folder = [*source.names, ""]
    by_folder = [by_folder[label] for label in source.labels.tolist()]
    forget_labels(source)
    stored, first, unmatched, misses = list[str](), dict[int, str](), list[str](), 0
    labels, mentioned = source.labels, np.zeros(len(source), bool)
    for labelled in rows:
        place, paths, label = labelled
        if "\n" in label:
            raise TaxoscopeError(f"{table}, {place}: the label {label!r} spans lines. Check the quotation marks.")
        typed, images = next(((path, images) for path in paths if (images := find(path, leeway))), (paths[0], []))
        if not (images := images or moved(labelled)):
            if (misses := misses + 1) <= _LISTED:
                unmatched.append(f"{place}: {typed}")
            continue
        if len(images) > 1:
            candidates = some([source.item(image).path for image in images])
            raise TaxoscopeError(f"{table}, {place}: {typed!r} could be any of {candidates}. Write the whole path.")
        image, mentioned[images[0]] = images[0], True
        earlier = stored[labels[image]] if labels[image] != UNLABELLED else ""
        if (
            leeway != AS_WRITTEN
            and first.setdefault(image, plain_path(typed)) != plain_path(typed)
            and earlier != label
        ):
            raise TaxoscopeError(
                f"{table}, {place}: {typed!r} and {first[image]!r} could both be {source.item(image).path!r}, and have "
                "different labels. Write the paths as they are on disk."
            )
        if label and label not in earlier.split(SEVERAL):
            labels[image] = source.number(label := f"{earlier}{SEVERAL}{label}" if earlier else label)
            stored += [label] * (len(stored) < len(source.names))
    if not mentioned.any():
        raise _no_match(table, source, root)
    if misses:
        warn(f"{misses:,} rows of {table} match no image, such as {some(unmatched, _LISTED)}.")
    settle_labels(source, table, separators=";|,")
    _keep_other_split(source, mentioned, by_folder, table)
