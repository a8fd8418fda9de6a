"""Being one rank. As a program, this is what `local` starts."""

import json
import os
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..console import is_first_rank, say
from ..data.shards.locating import Data
from ..errors import Failed, TaxoscopeError, explain
from ..processes import collect_seldom, die_with, leave
from ..trainer.config import validate
from ..trainer.job import Job, prepare
from ..trainer.ranks.network import LOOPBACK, own_address, resolve, roll_call
from ..trainer.ranks.watchdog import Watchdog
from ..trainer.tracking.process import tracked
from .debugging import expect_debugger
from .environment import MEETING_SECONDS, meeting_place, signal_step
from .messages import tell_user
from .plan import stop_at_once
from .signals import handling

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group

# Opens a job once the ranks have met. Its second argument tells whether this rank has had a stop signal.
Opening = Callable[["Group", Callable[[], bool]], Job]


def already_finished(job: Job) -> bool:
    """If so, MLflow is given whatever it lacks."""
    if finished := job.run.finished:
        with tracked(job.run, job.config.tracking, enabled=is_first_rank()):
            say(f"{job.run.folder} is already finished.")
    return finished


def opened_by_first(opening: Callable[["Group"], Job], group: "Group", told_to_stop: Callable[[], bool]) -> Job:
    """Call an `opening` in which the first rank works and the others wait, so that the first may stop at any point."""
    with handling(stop_at_once) if group.first else nullcontext():
        group.control.on_first(lambda: told_to_stop() and stop_at_once())
        return opening(group)


def be_rank(
    job: Job | Opening,
    folder: Path,
    store_file: Path | None = None,
    tell: Callable[[TaxoscopeError], object] = tell_user,
) -> dict[str, Any]:
    """Do `job`, or the one that the ranks open together, in the run `folder`. Every rank returns the results.

    Only the first looks at how far the run is: on NFS the others may not yet see what it has written.
    """
    heard: list[int] = []
    with Watchdog(heard, tell, signal_step) as watchdog, handling(heard.append, watchdog.alarm):
        # Everything is imported before the process group exists, or its threads can outlive it.
        import timm  # noqa: F401
        from torch.distributed import FileStore

        from ..discovery.training import starts_from_survey, survey_and_train
        from ..trainer.dry_run import estimate_run
        from ..trainer.ranks.group import collectives, join
        from ..trainer.sizing import within_memory
        from ..trainer.training import train

        store, host = (FileStore(str(store_file), -1), LOOPBACK) if store_file else meeting_place(folder)
        if os.environ["WORLD_SIZE"] != "1":
            call = partial(roll_call, store, seconds=MEETING_SECONDS)
            watchdog.connect(own_address(call(resolve(host))), call)
        with join(store) as group:
            watchdog.collectives, watchdog.waiting = collectives, lambda: group.control.waiting
            if callable(job):
                job = job(group, lambda: bool(heard))
            if job.dry:
                within_memory(partial(estimate_run, job, group), job, group)
            elif not group.control.on_first(partial(already_finished, job)):
                work = survey_and_train if starts_from_survey(job) else train
                within_memory(partial(work, job, group, lambda: bool(heard)), job, group)
            return group.control.on_first(job.results)


def main(folder: Path) -> NoReturn:
    """Train as `folder/job.json` says, and send any error to the parent, which reports one for all."""
    order = json.loads((folder / "job.json").read_text())
    die_with(order["parent"])
    collect_seldom()
    expect_debugger()

    def report(error: Exception) -> int:
        known = explain(error) if isinstance(error, OSError) else error
        expected = isinstance(known, TaxoscopeError)
        status = getattr(known, "status", 1) if expected else 1
        message = str(known) if expected else f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}"
        line = {"status": status, "message": message, "expected": expected}
        os.write(order["reports"], json.dumps(line).encode() + b"\n")
        return status

    try:
        config, ranks = validate(order["config"], importing=True), int(os.environ["WORLD_SIZE"])
        data = Data(os.environ.pop("TAXOSCOPE_RANK_DATA"), order["index"] and Path(order["index"]))
        job = prepare(config, data, Path(order["run"]), ranks)._replace(dry=order["dry"])
        be_rank(job, job.run.folder, folder / "store", report)
    except BdbQuit:
        leave(report(Failed("Quit in the debugger. The same command resumes from the last checkpoint.")))
    except Exception as error:
        leave(report(error))
    leave(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
