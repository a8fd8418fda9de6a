"""The tables that show the current answer and the corrections, and what editing the latter two means."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...console import say, warn
from ...data.sources.finder import plain_path
from ...data.sources.tables import has_columns, read_records, read_table, tidy, write_table
from ...errors import TaxoscopeError, some
from ...inference.rows import write_assignments
from ...records.publishing import is_edited, last_written, publishing
from ...records.rounds import DiscoveryRun
from .events import Event
from .replay import Assignments, replay
from .spreadsheets import Repair
from .table_edits import label_for

_EDITS = ("path", "label", "parent", "replaced", "content", "rejected", "version")
_EDGES = ("parent", "child")
Cells = dict[str, str]


def _edits(current: Assignments) -> list[Cells]:
    """`version` is the last event that the table shows, so that a copy that was left open undoes nothing later."""
    said, rows, version = current.said, [], len(current.said.events)
    for content in {*said.labels, *(content for content, ids in said.rejections.items() if ids)}:
        path, own = said.photos.get(content, ("", ""))
        label, rejected = said.name(said.labels.get(content, "")), said.rejections.get(content, ())
        listed = json.dumps(sorted({*map(said.name, rejected)}), ensure_ascii=False) if rejected else ""
        cells = path, label, label and current.parent(label), said.name(own), content, listed, str(version)
        rows.append(dict(zip(_EDITS, cells, strict=True)))
    return sorted(rows, key=lambda row: (row["path"], row["content"]))


def _publish(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with publishing(path) as scratch:
        write_table(scratch, columns, rows)


def publish_corrections(run: DiscoveryRun, current: Assignments) -> None:
    """Write `edits.csv` and `moves.csv`, each if there is anything that deleting it would forget."""
    standing = [current.said.events[number - 1] for number in current.said.done]
    for path, columns, rows, needed in (
        (run.edits_file, _EDITS, [[*row.values()] for row in _edits(current)], any(not e.moves for e in standing)),
        (run.moves_file, _EDGES, [[parent, node] for node, parent in current.moves.items()], bool(current.moves)),
    ):
        if needed or path.exists():
            _publish(path, columns, rows)
        else:
            last_written(path).unlink(missing_ok=True)


def publish_answers(run: DiscoveryRun, current: Assignments) -> None:
    """Write the assignments, the doubtful labels, the suggested names and, unless someone is editing it, the tree."""
    with publishing(run.assignments_file) as scratch:
        write_assignments(scratch, current.rows())
    doubts = (
        (current.paths[n], current.names[current.category[n]], current.names[other], f"{chance:.4f}", current.row_id(n))
        for n, (other, chance) in current.doubts.items()
    )
    _publish(run.doubts_file, ("path", "label", "suggestion", "confidence", "id"), doubts)
    if not is_edited(run.taxonomy_file):
        _publish(run.taxonomy_file, _EDGES, current.edges())
    if current.round.inputs.candidates:
        suggested = ((current.names[n], own) for n, names in current.suggestions.items() for own in names)
        rows = ((category, name, parent, f"{score:.4f}") for category, (name, parent, score) in suggested)
        _publish(run.suggestions_file, ("category", "name", "parent", "score"), rows)
    elif last_written(run.suggestions_file).exists() and not is_edited(run.suggestions_file):
        for path in (run.suggestions_file, last_written(run.suggestions_file)):
            path.unlink(missing_ok=True)


def forgetting(table: Path, current: Assignments, moves: bool) -> Event | None:
    """Return the undoing of all that a table showed, if it has been deleted."""
    said = current.said
    undone = [number for number in said.done if bool(said.events[number - 1].moves) == moves]
    if table.exists() or not last_written(table).exists() or not undone:
        return None
    say(f"{table} has been deleted, so the corrections that it held are forgotten.")
    return Event(origin="table", undo=undone)


def is_edits(table: Path) -> bool:
    return table.is_file() and has_columns(table, "path", "label", "parent", "replaced")


def _rejected(cell: str, place: str) -> list[str]:
    try:
        names = json.loads(cell or "[]")
    except (ValueError, RecursionError):
        names = None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TaxoscopeError(f'{place}: `rejected` is not a list such as ["heron"]. Clear it.')
    return names


def edits_of_edits(table: Path, current: Assignments, own: bool) -> Event | None:
    """Return what was changed in the run's `own` `edits.csv`, or else what another run's adds."""
    said, event, lost = current.said, Event(origin="table", table=table.name if own else str(table.resolve())), []
    rows = list(read_records(table, _EDITS[:2], _EDITS))
    versions = [int(cells["version"]) for _, cells in rows if own and cells["version"].isdecimal()]
    if versions:
        shown = _edits(replay(current.round, said.events[: min(versions)]))
    elif own and last_written(table).exists():
        shown = [cells for _, cells in read_records(last_written(table), _EDITS[:2], _EDITS)]
    else:
        shown = _edits(current)
    before, taken = {cells["content"]: cells for cells in shown}, said.taken.get(event.table, {})
    pairs = ((tidy(before[c["content"]]["label"]), c["label"]) for _, c in rows if c["content"] in before)
    repair, gone = Repair(table, pairs, current.numbers), set(before if own else ())
    contents = dict(zip(map(plain_path, current.paths), current.round.inputs.contents, strict=True))
    then = {cells["label"] for cells in shown}

    def changed(content: str, column: str, was: str | None, now: str) -> bool:
        """What an earlier saving of the same table has said is not said again."""
        key = f"{content}-{min(versions, default=len(said.events) * own)}-{column}"
        event.rows |= {key: now} if taken.get(key, was) != now else {}
        return key in event.rows

    for line, cells in rows:
        if not (content := cells["content"] or contents.get(plain_path(cells["path"]))):
            lost.append(f"line {line}: {cells['path']}")
            continue
        gone.discard(content)
        was, place = before.get(content), f"{table}, line {line}"
        label = repair(cells["label"], issued := tidy(was["label"]) if was else None, line)
        if changed(content, "label", issued, label):
            event.labels[content] = label_for(current, said.meant(label, shown=then), place)
        names = [repair(name, None, line) for name in _rejected(cells["rejected"], place)]
        if changed(
            content, "rejected", json.dumps(_rejected(was["rejected"] if was else "", place)), json.dumps(names)
        ):
            event.rejections[content] = [said.id_for(said.meant(name, shown=then)) for name in names]
        if content in event.labels or content in event.rejections:
            event.photos |= current.whereabouts(current.round.images.get(content, ())) or {content: (cells["path"], "")}
    gone = {content for content in gone if changed(content, "label", None, "\n")}
    if lost:
        warn(f"{len(lost):,} rows of {table} match no photo: {some(lost)}.")
    event.labels |= dict.fromkeys(gone)
    event.rejections |= {content: [] for content in gone}
    event.text = f"Edited {table.name}"
    return event if event.labels or event.rejections else None


def edits_of_moves(table: Path, current: Assignments) -> list[Event]:
    """Return the undoing of every move in the tree, and then the moves that the edited `moves.csv` has."""
    said = current.said
    moves = {child: parent for _, (parent, child) in read_table(table, _EDGES) if parent and child}
    if moves == current.moves:
        return []
    undone = [number for number in said.done if said.events[number - 1].moves]
    moves = {said.id_for(node) if node in current.numbers else node: parent for node, parent in moves.items()}
    again = [Event(origin="table", text=f"Edited {table.name}", moves=moves)] * bool(moves)
    return [Event(origin="table", undo=undone), *again]
