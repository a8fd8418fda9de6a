"""The jobs of one `train` command. They can be prepared only when their data is ready, which for tars takes work."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ..data.shards.indexing import is_read_in_place, names_tars
from ..data.shards.locating import Data, make_ready
from ..data.shards.workers import ALONE, Team
from ..errors import Stopped, TaxoscopeError
from ..records.config import Config
from ..records.run import Run
from ..trainer.job import INDEX, Job, check_start, label_key_for, prepare
from .signals import handling

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group


def stop_at_once(_: int = 0) -> NoReturn:
    """Handle a stop signal during work that has no steps to stop between."""
    raise Stopped("Stopped before training began. The same command resumes.")


def team_of(group: "Group", told_to_stop: Callable[[], bool]) -> Team:
    from ..trainer.device.hardware import decode_workers

    return Team(group.ranks.index, group.ranks.count, decode_workers(), group.control.exchange, told_to_stop)


class Plan:
    """One job in `folder` or, with `seeds`, one for each in `folder/seed-N`. They share one index of tars."""

    def __init__(
        self,
        configure: Callable[[Run, dict[str, int]], Config],
        seeds: list[int] | None,
        data: str,
        label_key: str | None,
        folder: Path,
        ranks: int,
    ) -> None:
        """`configure` returns a run's settings, with the given ones over them."""
        if seeds is not None and (Run(folder).started or folder.is_file()):
            kind = "a file" if folder.is_file() else "itself a run"
            raise TaxoscopeError(
                f"{folder} is {kind}, and --seeds puts a run for each seed in it. Give --run a new folder."
            )
        self.runs = [Run(folder)] if seeds is None else [Run(folder / f"seed-{seed}") for seed in seeds]
        for run in self.runs:
            run.refuse_foreign()
        own = [{}] if seeds is None else [{"seed": seed} for seed in seeds]
        self.configs = list(map(configure, self.runs, own))
        for config in self.configs:
            check_start(config, ranks)
        self.data, self.in_place, self.index = Data(data), is_read_in_place(data), folder / INDEX
        # Once a run has begun on the data, tars that have changed are refused, and not indexed anew.
        self.fixed = any(run.started and (run.record().get("index") or not names_tars(data)) for run in self.runs)
        self.label_key = label_key_for(data, label_key, self.runs)
        self._ranks, self._jobs = ranks, list[Job]()

    def jobs(self, team: Team = ALONE) -> list[Job]:
        """The first call makes the data ready, and checks every job before any trains."""
        if not self._jobs:
            with handling(stop_at_once) if self.in_place and team is ALONE else nullcontext():
                if self.in_place or self.label_key is not None:
                    self.data = make_ready(self.data.name, self.index, self.label_key, team, self.fixed)
                pairs = zip(self.configs, self.runs, strict=True)
                self._jobs = [prepare(config, self.data, run.folder, self._ranks) for config, run in pairs]
        return self._jobs

    def opened_by(self, number: int, group: "Group", told_to_stop: Callable[[], bool]) -> Job:
        """Return one job, which a launcher's ranks open together."""
        return self.jobs(team_of(group, told_to_stop))[number]
