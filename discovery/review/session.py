"""All that one server knows of its run, kept in step with the disk."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import TaxoscopeError
from ...records.rounds import DiscoveryRun
from ...storage import locked
from ..annotations.corrections import Corrections, signature
from ..annotations.replay import Assignments, replay
from ..annotations.round import Round
from ..annotations.tables import publish_answers
from ..originals import find_originals
from .actions import Change
from .updating import Update, what_changed

_BUSY = "The run is being updated, so nothing was changed. Try again when that has finished."
WRITTEN_AT_ONCE = 2_000  # photos. A larger run's assignments take too long to write before each action's reply.
PAUSE = 3.0  # seconds without an action, after which they are written


class ReviewSession:
    """Whoever uses it holds its `lock`."""

    def __init__(self, run: DiscoveryRun, photos: str | Path | None) -> None:
        run.require_round("review")
        if not run.mark_file.exists():
            raise TaxoscopeError(f"{run.folder} cannot be corrected. Review the folder that `discover --run` named.")
        self.run, self.lock, self._photos, self._loaded = run, threading.RLock(), photos, dict[object, Round]()
        self.update: Update | None = None
        self.changed: dict[int, str | None] = {}  # by the last update: each photo's earlier category
        self.changes: dict[str, Any] | None = None
        self.pictures, self._timer = "", threading.Timer(PAUSE, self.write_tables)
        self._seen: object = self._signature()
        self._read()
        self.folder = find_originals(run, self.current, photos)
        if all(self.current.round.inputs.own):
            raise TaxoscopeError(f"Every photo of {run.folder} has its label already, so there is nothing to review.")
        self._watch_photos()

    @property
    def current(self) -> Assignments:
        return self._corrections.current

    @property
    def stamp(self) -> str:
        """Names the round, since an id may mean another photo in the next, and the last event."""
        return f"{self.pictures}.{len(self.current.said.events)}"

    def _signature(self) -> object:
        return signature([self.run.log_file, self.run.results_file, *self.run.tables, self.run.rounds])

    def _watch_photos(self) -> None:
        """A file that moves changes its folder."""
        self._folders = [self.folder / name for name in {*map(os.path.dirname, self.current.paths)}]
        self._folders_seen = signature(self._folders)

    def _show(self) -> None:
        """Follow the round that the current answer rests on."""
        round = self.current.round
        if (pictures := f"{round.number}-{round.run.record_file.stat().st_mtime_ns}") != self.pictures:
            round.mixed  # noqa: B018  (This reads the clustering before an update can move it.)
            self.changed, self.changes, self.pictures = {}, None, pictures
        self.shards, self.estimate = round.run.shards(), round.run.record()["estimate"]

    def _read(self) -> None:
        self._corrections = Corrections(self.run, self._loaded).take_edits(self._photos)
        self._show()

    @property
    def updating(self) -> bool:
        return self.update is not None and self.update.running

    def refresh(self) -> None:
        """Take in a round that has finished, whoever ran it, and corrections from elsewhere."""
        self._follow()
        if self._corrections.unsaved and self.run.finished and not self.updating:
            self.write_tables()

    def _follow(self) -> None:
        if self.updating or not self.run.finished:
            return
        if (now := self._signature()) == self._seen and signature(self._folders) == self._folders_seen:
            return
        before = self.current
        self._read()
        if self.current.round.number > before.round.number and self.current.said.rounds != before.said.rounds:
            self.changed, self.changes = what_changed(before, self.current)
        self._seen = now
        self._watch_photos()

    def act(self, stamp: str, decide: Callable[[Assignments, Assignments], Change]) -> dict[str, str]:
        """Record what `decide` makes of the current answer and of the one that the page's `stamp` names."""
        if self.updating:
            raise TaxoscopeError(_BUSY)
        with locked(self.run.round_lock, _BUSY):
            if not self.run.finished:
                raise TaxoscopeError("The last update did not finish, so nothing was changed. Press Update again.")
            self._follow()
            (pictures, _, position), current = stamp.partition("."), self.current
            if pictures != self.pictures or not position.isdecimal():
                raise TaxoscopeError("Another round is shown now, so nothing was changed. Look again, and repeat it.")
            seen = current if stamp == self.stamp else replay(current.round, current.said.events[: int(position)])
            self._corrections.add((change := decide(current, seen)).event)
            try:
                self._corrections.save()
            except BaseException:
                self._seen = None  # The next request reads what is really on disk.
                raise
            if self.current.round is not current.round:
                self._show()
            self._timer.cancel()
            if len(current.paths) <= WRITTEN_AT_ONCE:
                publish_answers(self.run, self.current)
            else:
                self._timer = threading.Timer(PAUSE, self.write_tables)
                self._timer.start()
            self._seen = self._signature()
        return {"said": change.said or change.event.text, "category": change.category}

    def write_tables(self) -> None:
        """If the run is busy, whoever has it writes them."""
        with self.lock, suppress(TaxoscopeError, OSError), locked(self.run.round_lock, _BUSY):
            if self.run.finished and not self.updating:
                self._follow()
                self._corrections.save()
                publish_answers(self.run, self.current)
                self._seen = self._signature()

    def close(self) -> None:
        if self._timer.is_alive():
            self._timer.cancel()
            self.write_tables()

    def start_update(self, skip_bad: bool = False) -> None:
        if not self.updating:
            if not self.folder.is_dir():
                raise TaxoscopeError(
                    f"{self.folder} has gone. Start `review` again, and name its new place with --photos."
                )
            if self.current.labelled[self.current.round.trained_on].all():
                raise TaxoscopeError(
                    "Every photo has a label now, so there is nothing to sort. Run `taxoscope export`."
                )
            self._timer.cancel()
            self.changed, self.changes = {}, None
            self.update = Update(self.run, self.folder, skip_bad)
