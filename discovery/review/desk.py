"""All that one server knows of its run, kept in step with the disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...data.shards import Shards
from ...errors import TaxoscopeError
from ...records.run import Run
from ...storage import locked
from ..originals import find_originals, require_round, round_shards
from .actions import Change
from .ledger import Ledger, read_edits, signature
from .round import read_round
from .sorting import Sorting
from .updating import Update, what_changed

_BUSY = "The run is being updated, so nothing was changed. Try again when that has finished."


class Desk:
    """One thread at a time may use it."""

    shards: Shards
    ledger: Ledger

    def __init__(self, run: Run, photos: str | Path | None) -> None:
        require_round(run, "review")
        if not run.input_file.exists():
            raise TaxoscopeError(f"{run.folder} cannot be corrected. Review the folder that `discover --run` named.")
        self.run, self._issued = run, signature(run.issued_file)
        self.update: Update | None = None
        self.changed: list[int] = []
        self.changes: dict[str, Any] | None = None
        self._load()
        self.folder = find_originals(run, self.shards, photos)
        if all(self.sorting.round.own):
            raise TaxoscopeError(f"Every photo of {run.folder} has its label already, so there is nothing to review.")

    @property
    def sorting(self) -> Sorting:
        return self.ledger.sorting

    @property
    def stamp(self) -> str:
        """Names the round, since an id may mean another photo in the next."""
        return f"{self.sorting.round.number}-{self._issued[0][-1]}"

    def _load(self) -> None:
        shards = round_shards(self.run)
        (round := read_round(self.run, shards, read_edits(self.run))).mixed  # noqa: B018  (before its files can move)
        self.shards, self.ledger, self.estimate = shards, Ledger(self.run, round), self.run.record()["estimate"]

    @property
    def updating(self) -> bool:
        return self.update is not None and self.update.running

    def refresh(self) -> None:
        """Take in a round that has finished, whoever ran it, and corrections from elsewhere."""
        if self.updating:
            return
        if self.run.finished and (issued := signature(self.run.issued_file)) not in ([], self._issued):
            before = self.sorting
            self._load()
            self._issued, (self.changed, self.changes) = issued, what_changed(before, self.sorting)
        self.ledger.refresh()

    def _changing(self, stamp: str, work: Callable[[], dict[str, str]]) -> dict[str, str]:
        if self.updating:
            raise TaxoscopeError(_BUSY)
        with locked(self.run.round_lock, _BUSY):
            self.refresh()
            if stamp != self.stamp:
                raise TaxoscopeError("A new round has finished, so nothing was changed. Look again, and repeat it.")
            return work()

    def act(self, stamp: str, decide: Callable[[Sorting], Change]) -> dict[str, str]:
        def work() -> dict[str, str]:
            self.ledger.apply(change := decide(self.sorting))
            return {"said": change.text, "category": change.category}

        return self._changing(stamp, work)

    def undo(self, stamp: str, entry: int) -> dict[str, str]:
        return self._changing(stamp, lambda: {"said": f"Undone: {self.ledger.undo(entry)}"})

    def start_update(self) -> None:
        if not self.updating:
            if not self.folder.is_dir():
                raise TaxoscopeError(
                    f"{self.folder} has gone. Start `review` again, and name its new place with --photos."
                )
            if self.sorting.labelled[self.sorting.round.trained_on].all():
                raise TaxoscopeError(
                    "Every photo has a label now, so there is nothing to sort. Run `taxoscope export`."
                )
            self.changed, self.changes = [], None
            self.update = Update(self.run, self.folder, self.run.folder / ".update.log")
