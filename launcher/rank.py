"""Being one rank. As a program, this is what `local` starts."""

import json
import os
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ..console import is_first_rank
from ..errors import Failed, TaxoscopeError, explain
from ..processes import collect_seldom, die_with, leave
from ..trainer.ranks.network import LOOPBACK, own_address, resolve, roll_call
from ..trainer.ranks.watchdog import Watchdog
from .debugging import expect_debugger
from .environment import MEETING_SECONDS, meeting_place, signal_step
from .messages import tell_user
from .signals import handling
from .tasks import Opening, Task, task_of, training


def be_rank(
    task: Task,
    folder: Path,
    trains: bool = True,
    own_store: bool = False,
    tell: Callable[[TaxoscopeError], object] = tell_user,
) -> Any:
    """Meet the other ranks in `folder`, do `task` with them, and return its result.

    With `own_store` they meet in a file there, and otherwise where their launcher says.
    """
    heard: list[int] = []
    with Watchdog(heard, tell, signal_step) as watchdog, handling(heard.append, watchdog.alarm):
        # The libraries are imported before the process group exists, or its threads can outlive it.
        import timm  # noqa: F401
        from torch.distributed import FileStore

        from ..trainer.ranks.group import collectives, join

        if trains:
            import_module("..trainer.engine", __package__)
        store, host = (FileStore(str(folder / "store"), -1), LOOPBACK) if own_store else meeting_place(folder)
        if os.environ["WORLD_SIZE"] != "1":
            call = partial(roll_call, store, seconds=MEETING_SECONDS)
            watchdog.connect(own_address(call(resolve(host))), call)
        with join(store) as group:
            watchdog.collectives, watchdog.waiting = collectives, lambda: group.control.waiting
            return task(group, lambda: bool(heard))


def train_as_rank(opening: Opening, folder: Path) -> dict[str, Any]:
    """Do the job that a launcher's ranks open together in the run `folder`. Every rank returns the results."""
    results: dict[str, Any] = be_rank(partial(training, opening), folder)
    return results


def main(orders: int) -> NoReturn:
    """Do as the open file `orders` says, and send the result or any error to the parent, which reports one for all."""
    order = json.loads(os.pread(orders, os.fstat(orders).st_size, 0))
    die_with(order["parent"])
    collect_seldom()
    expect_debugger()

    def send(line: dict[str, Any]) -> None:
        os.write(order["reports"], json.dumps(line).encode() + b"\n")

    def report(error: Exception) -> int:
        known = explain(error) if isinstance(error, OSError) else error
        expected = isinstance(known, TaxoscopeError)
        status = getattr(known, "status", 1) if expected else 1
        message = str(known) if expected else f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}"
        send({"status": status, "message": message, "expected": expected})
        return status

    try:
        result = be_rank(task_of(order), Path(order["scratch"]), order["task"] in ("train", "estimate"), True, report)
        if is_first_rank():
            send({"result": result})
    except BdbQuit:
        leave(report(Failed("Quit in the debugger. The same command resumes from the last checkpoint.")))
    except Exception as error:
        leave(report(error))
    leave(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
