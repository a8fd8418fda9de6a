"""Labels that a user gives by editing a run's tables. They last from round to round, in `edits.csv`."""

import posixpath
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..console import say, warn
from ..data.sources.labels import plain_path
from ..data.sources.tables import read_records, write_table
from ..errors import TaxoscopeError, some
from ..records.publishing import note_read, publishing
from ..records.run import Run
from ..storage import checksum, write_json
from .contents import Photo
from .edited import Change, Row, changes, read_rows, refuse_disagreement, renamed_since
from .edits import ANCHORS, REJECTIONS, Edit, rejected_names
from .given import Wishes
from .identity import Past, Photos
from .own_labels import OwnLabels, label_by_table
from .passed_back import edited_in_place, is_edits, last_read

Edits = dict[Photo, Edit]


class Corrections(NamedTuple):
    table: OwnLabels | None  # that gave the labels, instead of the folders
    edits: list[Edit]
    read: dict[Path, bytes]  # the run's own tables that they came from
    taken: Path | None  # marks a table from elsewhere as read

    def store(self, run: Run) -> None:
        if self.table is None:
            run.table_file.unlink(missing_ok=True)
        else:
            write_table(run.table_file, ("path", "label", "content"), self.table)
        if run.edits_file in self.read:
            note_read(run, run.edits_file, self.read.pop(run.edits_file))
        if self.edits or run.edits_file.exists():
            with publishing(run, run.edits_file) as scratch:
                write_table(scratch, Edit._fields, self.edits)

    def mark_read(self, run: Run) -> None:
        for path, content in self.read.items():
            note_read(run, path, content)
        if self.taken:
            self.taken.touch()


def _stored(table: Path, rounds: list[Past], now: Photos) -> list[Change]:
    """From `edits.csv`. A row with no content is release 1's or a person's, and means the last photo at its path."""
    found = []
    for line, cells in read_records(table, ("path", "label"), Edit._fields):
        row = Row(
            line,
            plain_path(cells["path"]),
            cells["label"],
            False,
            "",
            cells["parent"],
            "",
            cells["content"],
            cells["rejected"],
        )
        past = None if row.content else next((past for past in rounds if past.has(row.path)), None)
        photo = Photo(row.content, "") if row.content else past.photo(row.path) if past else now.at(row.path)
        if re.fullmatch(r"d\d+-\d+", row.content):
            photo = now.by_digest(row.content, now.find(posixpath.basename(row.path)))
        found.append(Change(row, photo and photo._replace(label=cells["replaced"])))
    refuse_disagreement(table, ((photo, row) for row, photo in found if photo))
    return found


def _anchors(found: list[Change], newest: Past) -> Iterator[Change]:
    """A photo that is moved into a new category is seldom typical of it. Its surest photos hold it in place."""
    joined, members = {row.category for row, _ in found}, defaultdict(list)
    for row in read_rows(newest.run.issued_file):
        if row.novel and row.category in joined:
            members[row.category].append(row)
    if members:
        say(f"Photos were moved into {some(list(members))}. The {ANCHORS} surest of each become labels too.")
    moved = {row.path for row, _ in found}
    for rows in members.values():
        surest = sorted((row for row in rows if row.path not in moved), key=lambda row: -float(row.confidence or 0))
        yield from (Change(row, newest.photo(row.path)) for row in surest[:ANCHORS])


def _as_edits(table: Path, found: list[Change], now: Photos) -> Edits:
    if lost := [f"line {row.line}: {row.path}" for row, photo in found if photo is None]:
        warn(f"{len(lost):,} edited rows of {table} match no photo, or several: {some(lost)}.")
    edits = {}
    for row, photo in found:
        if photo:
            label = "" if now.source.no_class(row.category) else row.category
            edits[photo] = Edit(row.path, label, row.parent, photo.label, photo.content, row.rejected)
    return edits


def _apply(edits: Edits, now: Photos) -> list[Edit]:
    """Label the photos, and return the edits that still hold. One whose photo is away waits for it."""
    source, classes, kept, lapsed, away = now.source, set(now.labels), [], [], []
    spellings = {name.casefold(): name for name in source.names}
    for edit in edits.values():
        own = edit.replaced if edit.replaced in classes else ""
        images = [image for image in now.copies(edit.content) if now.labels[image] == own]
        if not now.copies(edit.content):
            away.append(edit)
        elif not images:
            lapsed += [edit.path] * (now.labels[now.copies(edit.content)[0]] != edit.label)
        else:  # even one that gives the photo its own label again, so that an older table cannot undo it
            label = edit.label if edit.label in classes else spellings.setdefault(edit.label.casefold(), edit.label)
            source.labels[images] = source.number(label)
            kept.append(edit._replace(path=source.item(images[0]).path, label=label, replaced=own))
    if lapsed:
        warn(f"{len(lapsed):,} corrected photos have since been moved, and their new folders count: {some(lapsed)}.")
    if away:
        paths = some([edit.path for edit in away])
        warn(f"{len(away):,} corrected photos are not among these: {paths}. Their labels wait until they are.")
    return sorted(kept + away)


def gather_corrections(now: Photos, run: Run, wishes: Wishes) -> Corrections:
    """Label the photos by their folders or a table, and then by the edits of this round and the earlier ones."""
    pasts = [Past(past, now) for past in run.newest_first()]
    rounds = [past for past in pasts if past.run.issued_file.exists()]
    tables, passed_back, table = edited_in_place(run), wishes.passed_back, None
    if wishes.table or (wishes.keeps_table and run.table_file.exists()):
        table = label_by_table(now, Path(wishes.given.name), wishes.table, run, pasts, wishes.keeps_table)
    now.note_labels()

    edits, read = Edits(), {path: path.read_bytes() for path in tables}
    if run.edits_file.exists():
        read[run.edits_file] = run.edits_file.read_bytes()
        last = next((past for past in pasts if past.run.photos.exists()), pasts[0])
        edits = _as_edits(run.edits_file, renamed_since(last, _stored(run.edits_file, pasts, now)), now)
        say(f"Using the {len(edits):,} labels in {run.edits_file}. Delete that file to forget them.")
    if passed_back and any(path.exists() and path.samefile(passed_back) for path in run.correctable):
        if not tables:
            say(f"{passed_back} has no new edits.")
        passed_back = None  # its edits are read anyway
    taken = passed_back and run.folder / f".table-{checksum(passed_back)[:16]}.read"
    newer: dict[str, tuple[Path, str]] = {}
    for path in [*tables, passed_back] if passed_back else tables:
        if is_edits(path):
            found, anchors = _stored(path, pasts, now), []
        else:
            found = changes(path, rounds, now, last_read(run, path) if path != passed_back else None)
            anchors = [anchor for anchor in _anchors(found, rounds[0]) if anchor.photo]
        fresh, defaults = _as_edits(path, found, now), _as_edits(path, anchors, now)
        if path == passed_back and taken and taken.exists():
            say(f"Using the {len(fresh):,} edited rows of {path} again, except where a later edit differs.")
            edits = defaults | fresh | edits
            continue
        for edit in fresh.values():
            other, label = newer.setdefault(edit.content, (path, edit.label))
            if label != edit.label:
                raise TaxoscopeError(f"{edit.path!r} is {label!r} in {other} and {edit.label!r} in {path}. Keep one.")
        say(f"Using the {len(fresh):,} edited rows of {path} as labels.")
        edits = defaults | edits | fresh
    return Corrections(table, _apply(edits, now), read, taken)


def store_rejections(edits: list[Edit], now: Photos, folder: Path) -> None:
    """Among a round's shards, where they are part of its input."""
    rejecting = [edit for edit in edits if edit.rejected and not edit.label]
    paths = {now.source.item(image).path: rejected_names(e) for e in rejecting for image in now.copies(e.content)}
    if paths:
        write_json(folder / REJECTIONS, {"format": 1, "photos": dict(sorted(paths.items()))})


def former_parents(now: Photos, classes: Collection[str], run: Run) -> dict[str, str]:
    """For classes whose folders were filled from the last round's new categories: where most of the photos hung."""
    last = next((past for past in run.newest_first() if past.issued_file.exists()), None)
    if not classes or last is None:
        return {}
    past, found = Past(last, now), {}
    gone = {*classes, *past.renamed}
    issued = {row.path: row.parent for row in read_rows(last.issued_file) if row.novel or row.category in gone}
    for name in sorted(classes):
        images = np.flatnonzero(now.source.labels == now.source.names[name]).tolist()
        if parents := [issued[path] for path in past.paths(images) if path in issued]:
            found[name] = statistics.mode(parents)
    return found
