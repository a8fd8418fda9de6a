"""The corrections on disk, and the history by which they are undone. The tables feed the same files."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...data.sources.tables import read_records, write_table
from ...errors import TaxoscopeError
from ...records.run import Run
from ...storage import flush, read_checked, replacing
from ..edits import Edit, read_moves
from .actions import Change
from .round import Round
from .sorting import Sorting


class _Entry(BaseModel):
    """`.history/N.json`. Edits and moves are given as before and after."""

    format: int = 1
    round: int = 0
    text: str
    edits: list[tuple[Edit | None, Edit]]
    moves: dict[str, tuple[str | None, str]]
    asked: list[str]
    moved_before: list[str] = []  # the nodes among `moves` that had been moved already


def read_edits(run: Run) -> list[Edit]:
    rows = read_records(run.edits_file, ("path", "label"), Edit._fields) if run.edits_file.exists() else ()
    return [Edit(**cells) for _, cells in rows]


def signature(*files: Path) -> list[tuple[int, ...]]:
    """Changes whenever one of the files does."""
    return [
        (found.st_ino, found.st_size, found.st_mtime_ns) for found in (file.stat() for file in files if file.exists())
    ]


def corrected(run: Run, round: Round, edits: Iterable[Edit]) -> Sorting:
    return Sorting(round, {round.key_of(edit): edit for edit in edits}, read_moves(run.moves_file))


class Ledger:
    """Whoever changes it holds the run's lock, and has just called `refresh`."""

    def __init__(self, run: Run, round: Round) -> None:
        self._run, self._round, self._folder = run, round, run.history
        self.entries: dict[int, tuple[str, list[str]]] = {}  # the text of each, and what it asked
        self._seen: object = None
        self.refresh()

    def _signature(self) -> object:
        return signature(self._run.edits_file, self._run.moves_file, self._folder)

    def _entry(self, number: int) -> _Entry:
        return _Entry(**read_checked(self._folder / f"{number}.json", _Entry, 1, "Remove it."))

    def refresh(self) -> None:
        """Take in what a person, `discover` or another server has written."""
        if (now := self._signature()) != self._seen:
            self.sorting = corrected(self._run, self._round, read_edits(self._run))
            numbers = sorted(int(file.stem) for file in self._folder.glob("*.json") if file.stem.isdecimal())
            self.entries = {number: ((entry := self._entry(number)).text, entry.asked) for number in numbers}
            self._seen = now

    def _store(self, sorting: Sorting) -> None:
        if sorting.edits != self.sorting.edits:
            write_table(self._run.edits_file, Edit._fields, sorting.edits.values())
        if sorting.moves != self.sorting.moves:
            write_table(self._run.moves_file, ("parent", "child"), [move[::-1] for move in sorting.moves.items()])
        flush(self._run.folder)
        self.sorting = sorting

    def apply(self, change: Change) -> None:
        """The history is written first. After a kill between the two, its entry undoes nothing."""
        before = self.sorting
        after = Sorting(self._round, before.edits | change.edits, before.moves | change.moves)
        after.tree  # noqa: B018  (it refuses a cycle)
        parents = {node: before.parent(node) if node in before.tree.index else None for node in change.moves}
        entry: dict[str, Any] = {
            "format": 1,
            "round": self._round.number,
            "text": change.text,
            "edits": [(before.edits.get(key), edit) for key, edit in change.edits.items()],
            "moves": {node: (parents[node], parent) for node, parent in change.moves.items()},
            "asked": change.asked,
            "moved_before": sorted(change.moves.keys() & before.moves.keys()),
        }
        self._folder.mkdir(exist_ok=True)
        with replacing(self._folder / f"{(number := max(self.entries, default=0) + 1)}.json") as scratch:
            scratch.write_text(json.dumps(entry))
        self._store(after)
        self.entries[number], self._seen = (change.text, change.asked), self._signature()

    def _in_this_tree(self, edit: Edit) -> Edit:
        """Each round numbers its learned groups anew, so an earlier round's gives way to where the photo is now."""
        sorting, images = self.sorting, self._round.images.get(self._round.key_of(edit))
        if images and re.fullmatch(r"group-\d+", edit.parent):
            return edit._replace(parent=sorting.parent(sorting.names[sorting.category[images[0]]]))
        return edit

    def undo(self, number: int) -> str:
        """What has been corrected again since stays as it is."""
        if number not in self.entries:
            raise TaxoscopeError("That has been undone already, perhaps in another tab.")
        entry, edits, moves = self._entry(number), dict(self.sorting.edits), dict(self.sorting.moves)
        used = entry.round != self._round.number
        for before, after in entry.edits:
            now = edits.get(key := self._round.key_of(after))
            if now and (now.label, now.rejected) == (after.label, after.rejected):
                edits.pop(key)
                edits |= {key: self._in_this_tree(before) if used else before} if before else {}
        issued = set(self._round.tree.edges)
        for node, (parent, moved_to) in entry.moves.items():
            if moves.get(node) == moved_to:
                moves.pop(node)
                moves |= (
                    {node: parent} if parent and (node in entry.moved_before or (parent, node) not in issued) else {}
                )
        (sorting := Sorting(self._round, edits, moves)).tree  # noqa: B018
        self._store(sorting)
        (self._folder / f"{number}.json").unlink()
        del self.entries[number]
        self._seen = self._signature()
        return entry.text + ". An update had used it, so update again." * bool(used and entry.edits)
