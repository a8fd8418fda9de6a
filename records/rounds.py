"""The folder of a run of `discover`, which holds its present round and its earlier ones. See docs/formats.md."""

import re
from pathlib import Path
from typing import Self

from ..data.shards import Shards
from ..errors import TaxoscopeError
from ..storage import SHARED
from ..urls import is_url
from .run import Run

OWNED = "0" * 64  # the content of the file that marks a folder as a run before its first round has begun


class DiscoveryRun(Run):
    def __init__(self, folder: Path, data: str | None = None) -> None:
        """`data` says where the round's shards are, if they have moved."""
        super().__init__(folder)
        self.data = data
        self.photos, self.inputs_file = folder / ".photos", folder / ".inputs.json"
        self.findings_file, self.answers_file = folder / "survey.npz", folder / ".answers.npz"
        self.skipped_file, self.suggestions_file = folder / "skipped.csv", folder / "suggestions.csv"
        # These tables show the current answer, and people edit them.
        self.assignments_file, self.doubts_file = folder / "assignments.csv", folder / "doubtful_labels.csv"
        self.edits_file, self.moves_file = folder / "edits.csv", folder / "moves.csv"
        # All rounds have the rest in common.
        self.log_file, self.labels_file = folder / ".corrections.jsonl", folder / ".labels.csv"
        self.options_file, self.origin_file = folder / ".given.json", folder / ".origin.json"
        self.mark_file, self.round_lock = folder / ".input", folder / ".round.lock"
        self.shared, self.staging, self.rounds = folder / SHARED, folder / ".staging", folder / "rounds"

    @property
    def tables(self) -> list[Path]:
        views = [self.assignments_file, self.doubts_file, self.edits_file, self.moves_file]
        return [*views, self.taxonomy_file, self.suggestions_file, self.labels_file]

    @property
    def products(self) -> list[Path]:
        own = [self.findings_file, self.answers_file, self.skipped_file, self.photos, self.inputs_file]
        return [*super().products, *own]

    @property
    def reserved(self) -> list[Path]:
        lasting = [self.mark_file, self.options_file, self.origin_file, self.log_file, self.shared]
        return [*self.products, *self.tables, *lasting, *([] if self.round_lock.exists() else [self.staging])]

    def _is_ours(self) -> bool:
        marked = self.mark_file.is_file() and re.fullmatch(rb"[0-9a-f]{64}", self.mark_file.read_bytes())
        return bool(marked) or super()._is_ours()

    @property
    def is_discovery(self) -> bool:
        """Whether the run that has started here is one of `discover`, and not of `train`."""
        return self.config().method.needs_guide

    def earlier(self) -> list["DiscoveryRun"]:
        """Return the rounds before this one, the oldest first."""
        numbers = sorted(int(path.name) for path in self.rounds.glob("*") if path.name.isdecimal())
        return [DiscoveryRun(self.rounds / str(number)) for number in numbers]

    def newest_first(self) -> list["DiscoveryRun"]:
        return [self, *reversed(self.earlier())]

    @property
    def is_archived(self) -> bool:
        place = self.folder.resolve()
        return place.parent.name == self.rounds.name and place.name.isdecimal() and not self.mark_file.exists()

    @property
    def home(self) -> "DiscoveryRun":
        """The folder that `--run` named, also for an earlier round that lies in it."""
        return DiscoveryRun(self.folder.resolve().parents[1]) if self.is_archived else self

    @property
    def round(self) -> int:
        """Its number by its place among the folders, which is too low if the last of them has been deleted."""
        if self.is_archived:
            return int(self.folder.resolve().name)
        return 1 + max((int(past.folder.name) for past in self.earlier()), default=0)

    def shards(self) -> Shards:
        if self.data:
            return Shards(self.data)
        data = self.record()["data"]
        return Shards(data if is_url(data) else str(self.folder / data))

    def require(self) -> Self:
        if not self.started and (past := self.earlier()):
            raise TaxoscopeError(f"{self.folder}'s new round has not begun. The last is in {past[-1].folder}.")
        return super().require()

    def require_round(self, command: str) -> None:
        if not self.require().is_discovery:
            raise TaxoscopeError(f"{self.folder} is a run of `train`, and {command} needs one of `discover`.")
        if not self.finished:
            raise TaxoscopeError(f"{self.folder} is not finished. Run its `discover` command again first.")
