"""Labels that a user gives by editing `assignments.csv`. They last from round to round, in `edits.csv`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..console import say, warn
from ..data.labels import Finder, plain_path, read_labels
from ..data.source import UNLABELLED_NAMES, Source
from ..data.tables import has_columns, read_table, write_table
from ..errors import TaxoscopeError, some
from .run import Run


class Edit(NamedTuple):
    label: str
    parent: str  # where a new label goes in a given tree
    replaced: str  # the label that the photo had otherwise. If that changes, the edit lapses.


class Feedback(NamedTuple):
    table: Path | None  # that gave the labels, instead of the folders
    edits: dict[str, Edit]  # by path

    def store(self, run: Run) -> None:
        if self.table is None:
            run.table_file.unlink(missing_ok=True)
        elif self.table != run.table_file:
            shutil.copyfile(self.table, run.table_file)
        if self.edits or run.edits_file.exists():
            write_table(run.edits_file, ("path", *Edit._fields), ([path, *edit] for path, edit in self.edits.items()))


def _rows(table: Path) -> Iterator[tuple[int, str, str, str, str]]:
    """Line, path, category, parent and confidence, the last without what a spreadsheet changes in a number."""
    columns = ("path", "category", *(name for name in ("parent", "confidence") if has_columns(table, "path", name)))
    for line, cells in read_table(table, columns):
        row = dict(zip(columns, cells, strict=True))
        digits = row.get("confidence", "").replace(",", ".").strip("0.")
        yield line, plain_path(row["path"]), row["category"], row.get("parent", ""), digits


def _same_name(typed: str, issued: str) -> bool:
    """A spreadsheet that opens and saves the table turns 007 into 7, and true into TRUE."""
    try:
        return typed.casefold() == issued.casefold() or float(typed) == float(issued)
    except ValueError:
        return False


def _edited_rows(table: Path, run: Run) -> Iterator[tuple[int, str, str, str]]:
    """The rows whose category is not as it was issued, by the round whose table this is most like."""
    rounds = [past.issued_file for past in (run, *reversed(run.earlier())) if past.issued_file.exists()]
    if not rounds:
        raise TaxoscopeError(
            f"{table} has a category column, as assignments.csv does, but {run.folder} has no finished round to "
            "compare it with. Give --run the folder that it came from, or rename that column to label."
        )
    typed = {path: (category, confidence) for _, path, category, _, confidence in _rows(table)}
    likest = max(rounds, key=lambda file: sum(typed.get(row[1]) == (row[2], row[4]) for row in _rows(file)))
    issued = {path: category for _, path, category, _, _ in _rows(likest)}
    for line, path, category, parent, _ in _rows(table):
        if path not in issued or not _same_name(category, issued[path]):
            yield line, path, "" if category.casefold() in UNLABELLED_NAMES else category, parent


def gather_feedback(source: Source, root: Path, run: Run, given: Path | None) -> Feedback:
    """Label `source` by its folders or a table, and then by the edits of this round and the earlier ones."""
    passed_back = given and has_columns(given, "path", "category") and not has_columns(given, "path", "label")
    table = (run.table_file if run.table_file.exists() else None) if passed_back else given
    if table:
        read_labels(source, table, root)
    find, names, edits = Finder(source, root), [*source.names, ""], {}
    if run.edits_file.exists():
        for _, (path, *cells) in read_table(run.edits_file, ("path", *Edit._fields)):
            if len(found := find(path)) == 1 and names[source.labels[found[0]]] == Edit(*cells).replaced:
                edits[found[0]] = Edit(*cells)
    if given and passed_back:
        rows = [(line, path, find(path), label, parent) for line, path, label, parent in _edited_rows(given, run)]
        if lost := [f"line {line}: {path}" for line, path, found, _, _ in rows if len(found) != 1]:
            warn(f"{len(lost):,} edited rows of {given} match no photo: {some(lost)}.")
        for _, _, found, label, parent in rows:
            if len(found) == 1:
                edits[found[0]] = Edit(label, parent, names[source.labels[found[0]]])
        say(f"{len(rows) - len(lost):,} edited rows of {given} become labels.")
    elif edits:
        say(f"Using the {len(edits):,} labels in {run.edits_file}. Delete that file to forget them.")
    spellings = {name.casefold(): name for name in source.names}
    for image, edit in edits.items():
        exact = edit.label in source.names
        source.labels[image] = source.number(
            edit.label if exact else spellings.setdefault(edit.label.casefold(), edit.label)
        )
    return Feedback(table, {source.item(image).path: edit for image, edit in sorted(edits.items())})
