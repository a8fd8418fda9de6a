"""A run's corrections as they stand: its log, and the events that edited tables and moved files add to it."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...console import warn
from ...errors import TaxoscopeError
from ...records.migrations.log import events_of
from ...records.migrations.rounds import is_old
from ...records.publishing import is_edited
from ...records.rounds import DiscoveryRun
from ..originals import holds_photos, likely_folders
from ..scanning import Scan, rescan
from . import tables
from .events import Event, append_events, read_events
from .moved_files import new_folders, refiled_photos, renamed_folders
from .replay import Assignments
from .rewinding import rewound
from .round import Round, has_answers, read_round
from .statements import Statements
from .table_edits import edits_in, is_issued


def signature(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """Return what changes whenever one of the files does."""
    marks = list[tuple[int, ...]]()
    for file in files:
        with suppress(OSError):
            marks.append(((found := file.stat()).st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return marks


def _settings_of(run: DiscoveryRun) -> tuple[object, ...]:
    """Return the settings that two rounds must share, for one to stand in for the other."""
    config = run.config()
    return "auto" if run.record()["estimate"]["used"] else config.classes, config.model, config.augment, config.seed


def _has_changed(folder: Path, current: Assignments) -> bool:
    """Return whether photos may have moved since the round. Moving one changes both of its folders."""
    if not all(os.path.lexists(os.path.join(folder, path)) for path in current.paths):
        return True
    began = current.round.run.config_file.stat().st_mtime_ns
    return any((folder / name).stat().st_ctime_ns > began for name in {*map(os.path.dirname, current.paths)})


class Corrections:
    """Reading changes nothing on disk. Whoever calls `save` holds the run's lock, and has read under it."""

    def __init__(self, run: DiscoveryRun, loaded: dict[object, Round] | None = None) -> None:
        """`loaded` keeps rounds in memory from one reading to the next."""
        self.run, self._loaded = run, {} if loaded is None else loaded
        self._answered = [past for past in run.newest_first() if has_answers(past)]
        events = [] if run.is_archived else read_events(run.log_file)
        self._stored, self._moved_at = len(events), dict[str, float]()
        self.upgraded = not events and bool(self._answered) and not run.is_archived and is_old(run)
        if self.upgraded:
            events = [Event(**event) for event in events_of(run)]
        elif self._answered and not events:
            events = self._round(self._answered[0]).as_events()
        self._current: Assignments | None = None
        self.said = Statements(events)

    def _round(self, run: DiscoveryRun) -> Round:
        key = run.folder, *signature([run.answers_file, run.record_file])
        if key not in self._loaded:
            for other in [other for other, round in self._loaded.items() if round.run.folder == run.folder]:
                del self._loaded[other]
            self._loaded[key] = read_round(run)
        return self._loaded[key]

    def _rounds(self) -> Iterable[Round]:
        """Yield the finished rounds, the newest first, with each photo under its true content."""
        for round in map(self._round, self._answered):
            if same := self.said.same:
                contents = [same.get(key, key) for key in round.inputs.contents]
                round = replace(round, inputs=round.inputs.model_copy(update={"contents": contents}))
            yield round

    def _base(self) -> Round:
        """Return the newest round or, if it used something that has been undone, the answers of a round before that."""
        newest = next(rounds := iter(self._rounds()))
        if not self.said.upholds(newest.number):
            with suppress(TaxoscopeError):
                settings = _settings_of(newest.run)
                for round in rounds:
                    if self.said.upholds(round.number) and _settings_of(round.run) == settings:
                        return round if round.images.keys() == newest.images.keys() else rewound(newest, round)
        return newest

    @property
    def has_answers(self) -> bool:
        return bool(self._answered)

    @property
    def next_round(self) -> int:
        return 1 + max([*self.said.rounds, *(self._round(past).number for past in self._answered[:1])], default=0)

    @property
    def current(self) -> Assignments:
        if self._current is None:
            self._current = Assignments(self._base(), self.said)
        return self._current

    @property
    def unsaved(self) -> bool:
        return len(self.said.events) > self._stored

    def add(self, event: Event | None) -> None:
        """An event that would make a cycle in the tree is refused."""
        if event is not None:
            before = self.said, self._current
            self.said, self._current = Statements([*self.said.events, event]), None
            try:
                if self.has_answers:
                    self.current.tree  # noqa: B018
            except TaxoscopeError:
                self.said, self._current = before
                raise

    def take_files(self, scan: Scan) -> None:
        if self.has_answers:
            self.add(renamed_folders(scan, self.current))
        self.add(new_folders(scan, self.said))
        if self.has_answers:
            before = self.current
            self.add(event := refiled_photos(scan, before))
            for content, (path, own) in event.photos.items() if event else ():
                if own and (images := before.round.images.get(content)) and own != before.own_id(images[0]):
                    with suppress(OSError):
                        self._moved_at[content] = (scan.root / path).stat().st_ctime

    def _take_table(self, table: Path, key: str, certain: bool = False) -> None:
        """Of an edit and a move into a class's folder that are both new, the later counts."""
        if event := edits_in(table, key, self.current, lambda: list(self._rounds()), certain):
            saved = table.stat().st_mtime
            event.labels = {key: id for key, id in event.labels.items() if self._moved_at.get(key, 0) <= saved}
            self.add(event)

    def take_tables(self, passed_back: Path | None = None) -> None:
        run = self.run
        if not self.has_answers:
            if passed_back:
                raise TaxoscopeError(
                    f"{passed_back} looks like a table that Taxoscope wrote, but --run has no finished round to "
                    "compare it with. Give --run the folder that it came from, or, if you chose every category in it, "
                    "give --label-column category."
                )
            return
        if not self.upgraded:
            self.add(tables.forgetting(run.edits_file, self.current, moves=False))
            self.add(tables.forgetting(run.moves_file, self.current, moves=True))
        followed = [run.doubts_file, run.assignments_file, *[run.edits_file, run.moves_file] * (not self.upgraded)]
        for table in sorted(filter(is_edited, followed), key=lambda table: table.lstat().st_mtime_ns):
            if table == run.edits_file:
                self.add(tables.edits_of_edits(table, self.current, own=True))
            elif table == run.moves_file:
                for event in tables.edits_of_moves(table, self.current):
                    self.add(event)
            elif is_issued(table):
                self._take_table(table, table.name, certain=is_old(run))
            else:
                warn(f"edits in {table} are not used. It must keep the columns that it had.")
        if passed_back and not any(own.exists() and own.samefile(passed_back) for own in run.tables):
            if tables.is_edits(passed_back):
                self.add(tables.edits_of_edits(passed_back, self.current, own=False))
            else:
                self._take_table(passed_back, os.path.relpath(passed_back.resolve(), run.folder.resolve()))

    def _take_moved(self, folders: list[Path]) -> None:
        """Follow the photos in the first of the `folders` that has any.

        A folder with none at its old path is searched only if it has the original's name, since it may be unrelated.
        """
        for folder in folders:
            if (held := holds_photos(folder, self.current)) and not _has_changed(folder, self.current):
                return
            if held or folder.name == folders[-1].name:
                scan = rescan(self.run, folder)
                if not self.current.round.images.keys().isdisjoint(scan.contents):
                    return self.take_files(scan)

    def take_edits(self, photos: str | Path | None = None) -> "Corrections":
        """Take in moved files and edited tables. `photos` is the photos' folder, if that has moved."""
        if not self.run.is_archived:
            with suppress(TaxoscopeError):  # What stands in the way of a scan is for `discover` to report.
                self._take_moved(likely_folders(self.run, photos))
            self.take_tables()
        return self

    def save(self) -> None:
        if self.unsaved:
            append_events(self.run.log_file, self.said.events[self._stored :])
            self._stored = len(self.said.events)
        if self.has_answers:
            tables.publish_corrections(self.run, self.current)


def current_answers(run: DiscoveryRun, photos: str | Path | None = None) -> Assignments:
    """Return a finished run's answers with every correction, for a command that only reads the run."""
    return Corrections(run).take_edits(photos).current
