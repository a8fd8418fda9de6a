"""Finding the rows that a person has changed in a table of assignments, doubtful labels or predictions.

A row's id holds its photo, its round and a checksum of its category as issued, so an edit shows in the row alone.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...console import say, warn
from ...data.sources.finder import plain_path
from ...data.sources.tables import has_columns, read_records, tidy
from ...data.sources.vocabulary import means_unlabelled
from ...errors import TaxoscopeError, some
from ...inference.rows import ROW_ID, name_checksum
from .events import Event
from .names import category_name
from .replay import Assignments, replay
from .round import Round
from .spreadsheets import Repair

_COLUMNS = ("path", "category", "label", "confidence", "source", "id")


class Row(NamedTuple):
    line: int
    path: str
    typed: str
    confidence: str
    by_user: bool | None  # None if the row does not say
    id: str


def _is_doubts(table: Path) -> bool:
    return has_columns(table, "path", "label", "suggestion")


def is_issued(table: Path) -> bool:
    """Return whether a table began as one of ours. A user's own has a column of labels, and replaces the folders."""
    if table.is_dir() or table.suffix.casefold() in (".json", ".jsonl"):
        return False
    return _is_doubts(table) or (has_columns(table, "path", "category") and not has_columns(table, "path", "label"))


def _read(table: Path) -> list[Row]:
    rows, column = [], "label" if _is_doubts(table) else "category"
    for line, cells in read_records(table, ("path", column), _COLUMNS):
        if "\n" in cells[column]:
            raise TaxoscopeError(f"{table}, line {line}: {cells[column]!r} spans lines. Check the quotation marks.")
        by_user = column == "label" or {"user": True, "model": False}.get(cells["source"].casefold())
        id = cells["id"] if ROW_ID.fullmatch(cells["id"]) else ""
        rows.append(Row(line, plain_path(cells["path"]), cells[column], cells["confidence"], by_user, id))
    return rows


def _ever_issued(current: Assignments, rounds: Sequence[Round]) -> Iterator[Assignments]:
    """Yield every answer that a table may have shown, the newest first."""
    yield current
    events, end = current.said.events, len(current.said.events)
    for round in rounds:
        start = current.said.position(round.number)
        yield from (replay(round, events[:count]) for count in range(end, start - 1, -1))
        end = start


def _with_ids(
    table: Path, rows: list[Row], current: Assignments, rounds: Sequence[Round], own: bool, certain: bool
) -> list[Row]:
    """Give rows that have lost their ids those of the issued table that most of them agree with.

    Unless that table is `certain`, a row is refused if it may as well be the model's answer in another. A table that
    is not the run's `own`, and that mostly disagrees, may be of other photos.
    """
    bare, ids, ever, most = [row for row in rows if not row.id], dict[str, str](), set[int](), -1
    newest = rounds[0]
    for shown in [replay(newest, newest.as_events())] if certain else _ever_issued(current, rounds):
        images, names = {plain_path(path): n for n, path in enumerate(shown.paths)}, [*map(tidy, shown.names)]
        listed = [(row, images[row.path]) for row in bare if row.path in images]
        agreeing = {row.line for row, image in listed if names[shown.category[image]] == row.typed}
        if shown is current or certain:
            settled = today = agreeing
        if origin := len(agreeing) > most:
            most, settled = len(agreeing), today | agreeing
        ids |= {row.path: shown.row_id(image) for row, image in listed if origin or row.path not in ids}
        ever |= agreeing
    told_apart = len(rounds) == newest.number and (own or 2 * most >= len(bare))
    found, unclear = [row for row in rows if row.id], []
    for row in bare:
        if row.path in ids and (certain or row.by_user or row.line in settled or (told_apart and row.line not in ever)):
            found.append(row._replace(id=ids[row.path]))
        elif row.by_user is not False:
            unclear.append(f"line {row.line}: {row.path}")
    if unclear:
        raise TaxoscopeError(
            f"{len(unclear):,} rows of {table} have no id, and nothing shows whether you or the model chose their "
            f"category: {some(unclear)}. Edit a table that has its column id, or keep only the rows that you "
            "corrected, with their paths as in assignments.csv and a column source that says user."
        )
    return found


def label_for(current: Assignments, typed: str, place: str) -> str:
    """Return the id of the category that a cell names, or "" if it names none."""
    if not typed or (typed not in current.numbers and means_unlabelled(typed)):
        return ""
    try:
        return current.said.id_for(category_name(current, typed))
    except TaxoscopeError as error:
        raise TaxoscopeError(f"{place}: {error}") from None


def edits_in(
    table: Path, key: str, current: Assignments, rounds: Callable[[], Sequence[Round]], certain: bool = False
) -> Event | None:
    """Return the edits that no event has taken yet. `key` names the table from one reading to the next.

    `certain` says that rows without an id are those of the newest of the `rounds`.
    """
    rows, said = _read(table), current.said
    if not all(row.id for row in rows):
        rows = _with_ids(table, rows, current, rounds(), key == table.name, certain)
    names = {name_checksum(name): tidy(name) for name in said.used_names}
    issued = [names.get(row.id.rpartition("-")[2]) for row in rows]
    cells = ((name, row.typed) for name, row in zip(issued, rows, strict=True) if name is not None)
    repair = Repair(table, cells, current.numbers, retyped=not any(row.confidence == "1.0" for row in rows))
    shown = set(filter(None, issued))
    taken, elsewhere = said.taken.get(key, {}), {edit for edits in said.taken.values() for edit in edits.items()}
    event, first, spellings = Event(origin="table", table=key), dict[str, Row](), dict[str, str]()
    for row, name in zip(rows, issued, strict=True):
        content, round, _, checksum = row.id.rsplit("-", 3)
        content, typed = said.same.get(content, content), repair(row.typed, name, row.line)
        as_issued = name_checksum(typed) == checksum or (name is not None and typed.casefold() == name.casefold())
        if as_issued and typed != name and typed in current.numbers:
            as_issued = name is None  # Two categories may differ in letter case alone.
        if (typed == taken[row.id]) if row.id in taken else (as_issued or (row.id, typed) in elsewhere):
            continue
        label: str | None = label_for(current, said.meant(typed, int(round), shown), f"{table}, line {row.line}")
        if label and said.name(label) not in current.numbers:
            label = spellings.setdefault(label.casefold(), label)
        if as_issued and not row.by_user:  # An edit has been taken back in the table.
            label = None
        if event.labels.setdefault(content, label) != label:
            other = first[content]
            what = repr(row.path) if other.path == row.path else f"one photo, as {other.path!r} and {row.path!r},"
            raise TaxoscopeError(
                f"{table}: {what} is {other.typed!r} on line {other.line} and {row.typed!r} on line {row.line}. "
                "Keep one."
            )
        first.setdefault(content, row)
        event.rows[row.id] = typed
        event.photos |= current.whereabouts(current.round.images.get(content, ())) or {content: (row.path, "")}
    if not event.rows:
        return None
    event.text = f"Edited {len(event.rows):,} row{'s' * (len(event.rows) != 1)} of {table.name}"
    say(f"Using the {len(event.rows):,} edited rows of {table} as labels.")
    if away := [row.path for content, row in first.items() if content not in current.round.images]:
        warn(
            f"{len(away):,} of those photos were not in the last round: {some(away)}. They count once they are in one."
        )
    return event
