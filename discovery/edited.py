"""Which rows of a table of assignments, doubts or predictions a person has changed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..console import warn
from ..data.sources.labels import plain_path
from ..data.sources.tables import has_columns, read_records
from ..errors import TaxoscopeError, some
from ..inference.predictions import is_unedited, remembered
from ..storage import checksum
from .contents import Photo
from .identity import Past, Photos

_COLUMNS = ("path", "category", "label", "novel", "confidence", "parent", "node", "suggestion", "content")
_NUMBERED = re.compile(r"novel-\d+")


class Row(NamedTuple):
    line: int
    path: str
    category: str
    novel: bool
    confidence: str
    parent: str
    node: str  # in a table of doubts, the suggestion
    content: str
    rejected: str = ""  # in a table of edits


class Change(NamedTuple):
    row: Row
    photo: Photo | None  # None if nothing says which it is


def is_doubts(table: Path) -> bool:
    return has_columns(table, "path", "label", "suggestion")


def is_assignments(table: Path) -> bool:
    return has_columns(table, "path", "category") and not has_columns(table, "path", "label")


def read_rows(table: Path) -> tuple[Row, ...]:
    """A round looks at each table several times, and parses it once."""
    return _parsed(table, checksum(table) if table.is_file() else "")


@lru_cache(maxsize=64)
def _parsed(table: Path, _: str) -> tuple[Row, ...]:
    return tuple(_rows(table))


def _rows(table: Path) -> Iterator[Row]:
    name = "label" if is_doubts(table) else "category"
    for line, cells in read_records(table, ("path", name), _COLUMNS):
        if "\n" in cells[name]:
            raise TaxoscopeError(f"{table}, line {line}: {cells[name]!r} spans lines. Check the quotation marks.")
        number = re.fullmatch(r"[01]([.,]\d+)?", cells["confidence"])
        confidence, novel = number[0].replace(",", ".") if number else "", cells["novel"].casefold() == "true"
        node = cells["node"] or cells["suggestion"]
        yield Row(
            line, plain_path(cells["path"]), cells[name], novel, confidence, cells["parent"], node, cells["content"]
        )


def _as_spreadsheets_save(name: str) -> str:
    """They turn 007 into 7, 1.10 into 1.1 or 1,1, and true into TRUE."""
    if re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", name):
        return repr(float(name.replace(",", ".")))
    return name.casefold()


def _agreement(rows: list[Row], issued: dict[str, Row]) -> tuple[int, int]:
    """By the columns that nobody edits. Without those, by the categories."""

    def marks(row: Row) -> tuple[object, ...]:
        return float(row.confidence or "nan"), _as_spreadsheets_save(row.node), _as_spreadsheets_save(row.parent)

    pairs = [(row, issued[row.path]) for row in rows if row.path in issued]
    if any(row.confidence for row in rows):
        return sum(a == b for row, then in pairs for a, b in zip(marks(row), marks(then), strict=True)), 0
    return len(pairs), sum(row.category == then.category for row, then in pairs)


def _by_path(table: Path) -> dict[str, Row]:
    return {row.path: row for row in read_rows(table)}


class Origin(NamedTuple):
    """The table that an edited one was made from."""

    file: Path
    past: Past
    rows: dict[str, Row]

    def photo(self, path: str, now: Photos) -> Photo | None:
        if not (content := self.rows[path].content):
            return self.past.photo(path)
        return Photo(content, next((now.labels[image] for image in now.copies(content)), ""))


def _origin(table: Path, rows: list[Row], rounds: list[Past]) -> Origin:
    """`rounds` are newest first, and the newest wins a tie."""
    if not rounds:
        raise TaxoscopeError(
            f"{table} looks like a table that Taxoscope wrote, but --run has no finished round to compare it with. "
            "Give --run the folder that it came from, or keep only its paths and a column named label."
        )
    if is_doubts(table):
        known = [past for past in rounds if past.run.doubts_file.is_file()] or rounds[:1]
        past = max(known, key=lambda past: _agreement(rows, _by_path(past.run.doubts_file)) if known[1:] else 0)
        unsure = {path: row._replace(confidence="") for path, row in _by_path(past.run.issued_file).items()}
        return Origin(past.run.issued_file, past, unsure)
    files = [(file, past) for past in rounds for file in (past.run.issued_file, *remembered(past.run.model_file))]
    origins = (Origin(file, past, _by_path(file)) for file, past in files)
    return max(origins, key=lambda origin: (*_agreement(rows, origin.rows), len(origin.rows) == len(rows)))


def _respelled(table: Path, rows: list[Row], issued: dict[str, Row]) -> list[Row]:
    """Undo what a spreadsheet did to names. It changes every row of a category alike, where a person changes some."""
    names, typed = Counter(row.category for row in issued.values()), defaultdict(list)
    for row in rows:
        if row.path in issued:
            typed[issued[row.path].category].append(row.category)
    verbatim = any(row.confidence == "1.0" for row in rows)  # which a spreadsheet would have made 1
    spelled, turned = defaultdict(list), dict[str, str]()
    for name in names:
        spelled[_as_spreadsheets_save(name)].append(name)
        alike = [other for other in typed[name] if _as_spreadsheets_save(other) == _as_spreadsheets_save(name)]
        if alike and name not in alike and len(alike[0]) <= len(name):
            whole = len(typed[name]) == names[name] and len(alike) > 1
            if whole or not (verbatim or alike[0] in names):
                turned[name] = alike[0]
    if turned:
        changed = some([f"{name} into {other}" for name, other in turned.items()])
        warn(f"a spreadsheet seems to have turned {changed} all through {table}. That is not taken as an edit.")

    def respell(row: Row) -> Row:
        meant = spelled[_as_spreadsheets_save(row.category)]
        if (then := issued.get(row.path)) and turned.get(then.category) == row.category:
            return row._replace(category=then.category)
        if then and then.category == row.category:
            return row
        if len(meant) > 1 and any(turned.get(name) == row.category for name in meant):
            raise TaxoscopeError(
                f"{table}, line {row.line}: {row.category!r} could be any of {some(meant)}, which a spreadsheet has "
                "made alike. Import the column as text, and edit it again."
            )
        same = len(meant) == 1 and (meant[0] in turned or meant[0].casefold() == row.category.casefold())
        return row._replace(category=meant[0]) if same else row

    return [respell(row) for row in rows]


def _is_from(row: Row, then: Row) -> bool:
    """Whether `row` is `then`, perhaps edited, and not some other round's or model's answer for that path."""
    if not (row.confidence and then.confidence):
        return True
    if row.novel and not then.novel and row.node == row.category and _NUMBERED.fullmatch(row.category):
        return False
    return abs(float(row.confidence) - float(then.confidence)) <= 0.51 / 10.0 ** len(row.confidence[2:])  # as saved


def _shows_an_edit(row: Row, parents: dict[str, str]) -> bool:
    """Without the row as it was written. A model's answer agrees with the row's `node` and `parent`."""
    if not row.confidence:
        return True
    if row.node and float(row.confidence) > 0.5:
        return row.node != row.category
    if row.category not in parents:
        return not _NUMBERED.fullmatch(row.category)
    return row.parent not in ("", parents[row.category])


def refuse_disagreement(table: Path, named: Iterator[tuple[object, Row]]) -> None:
    first: dict[object, Row] = {}
    for photo, row in named:
        if (other := first.setdefault(photo, row)).category != row.category:
            what = repr(row.path) if other.path == row.path else f"one photo, as {other.path!r} and {row.path!r},"
            raise TaxoscopeError(
                f"{table}: {what} is {other.category!r} on line {other.line} and {row.category!r} on line {row.line}. "
                "Keep one."
            )


def renamed_since(past: Past, found: list[Change]) -> list[Change]:
    """What was typed into a round's table is in that round's names for the classes."""

    def today(name: str) -> str:
        return past.renamed.get(name, name)

    return [
        Change(row._replace(category=today(row.category)), photo and photo._replace(label=today(photo.label)))
        for row, photo in found
    ]


def changes(table: Path, rounds: list[Past], now: Photos, read_before: Path | None = None) -> list[Change]:
    """`read_before` is an earlier state of `table`, whose own edits have been taken."""
    if rounds and is_unedited(table):
        return []
    origin = _origin(table, rows := list(read_rows(table)), rounds)
    rows, issued = _respelled(table, rows, origin.rows), origin.rows
    refuse_disagreement(table, ((row.path, row) for row in rows))
    taken: dict[str, str] = {}
    if read_before and _origin(read_before, before := list(read_rows(read_before)), rounds).file == origin.file:
        taken = {row.path: row.category for row in _respelled(table, before, issued)}
    parents = {row.category: row.parent for past in rounds[::-1] for row in read_rows(past.run.issued_file)}
    answered = parents | {row.category: row.parent for row in rows if row.node == row.category}
    found, unknown = [], 0
    for row in rows:
        then = issued.get(row.path)
        if then is None and "/" in row.path and len(images := now.find(row.path)) == 1:  # its path was corrected
            then = next((issued[path] for path in origin.past.paths(images) if path in issued), None)
        if then and _is_from(row, then):
            if row.category != taken.get(row.path, then.category):
                undone = row.category == then.category and then.novel
                found.append(Change(row._replace(category="") if undone else row, origin.photo(then.path, now)))
        elif _shows_an_edit(row, answered):
            namesake = row.confidence and not then and origin.past.paths(now.find(row.path))
            found.append(Change(row, None if namesake else now.at(row.path)))
        else:
            unknown += 1
    if unknown:
        warn(
            f"{unknown:,} rows of {table} look like a model's own answers, and are not taken as labels. If you have "
            "corrected any of them, clear its confidence."
        )
    refuse_disagreement(table, ((photo.content, row) for row, photo in found if photo))
    placed = [Change(row._replace(parent=parents.get(row.category, row.parent)), photo) for row, photo in found]
    return renamed_since(origin.past, placed)
