"""Starting ranks on this machine, and ending them all together."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from ..console import say
from ..errors import BY_STATUS, Failed, Stopped
from ..processes import stop_signals_held
from ..trainer.ranks.watchdog import SILENT, patience, stalled
from .signals import handling

GRACE_SECONDS = 5  # after one rank fails, for the others to finish failing
PAUSE = 0.05  # seconds between looks at the ranks


def _start(rank: int, count: int, files: list[int]) -> subprocess.Popen[bytes]:
    """The first of the open `files` holds the rank's order."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, **{key: str(value) for key, value in place.items()}}
    command = [sys.executable, "-P", "-m", "taxoscope.launcher.rank", str(files[0])]
    keyboard = None if count == 1 else subprocess.DEVNULL  # for a debugger
    return subprocess.Popen(command, env=environment, stdin=keyboard, stdout=2, pass_fds=files)


def _is_stopped(rank: subprocess.Popen[bytes]) -> bool:
    found = os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    return found is not None and found.si_code == os.CLD_STOPPED


def _wait(ranks: list[subprocess.Popen[bytes]], heard: list[int], seconds: float) -> list[int | None]:
    """Each rank's exit status, or None for one that outlived a failed rank for too long."""
    deadline, stopped = float("inf"), 0.0
    while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(status not in (None, 0, Stopped.status) for status in statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        # Several ranks watch each other. Pauses are counted, not timed, since Ctrl-Z stops this process too.
        stopped = stopped + PAUSE if len(ranks) == 1 and _is_stopped(ranks[0]) else 0
        if stopped > SILENT[bool(heard)] * seconds:
            raise Failed(stalled(0, socket.gethostname(), f"it has given no sign of life for {stopped:.0f} s"))
        time.sleep(PAUSE)
    return statuses


def _raise_cause(statuses: list[int | None], reports: list[dict[str, Any]]) -> None:
    """When one rank fails, the others fail for losing it. Report the cause, once."""
    for report in reports:
        if report["expected"]:
            raise BY_STATUS[report["status"]](report["message"])
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            raise Failed(f"Rank {rank} died of {signal.Signals(-status).name}. The same command resumes.")
    if reports:
        raise Failed(reports[0]["message"])
    if any(status != 0 for status in statuses):
        raise Failed(f"The ranks ended with the statuses {statuses}. The same command resumes.")


def run_ranks(task: str, order: dict[str, Any], count: int, passed: Sequence[int] = ()) -> Any:
    """Have `count` ranks do one of the tasks that `task_of` names, and return its result. `passed` are open files."""
    ranks: list[subprocess.Popen[bytes]] = []
    heard: list[int] = []
    seconds = patience()

    def forward(number: int) -> None:
        heard.append(number)
        impatient = heard.count(signal.SIGINT) > 1
        if len(heard) == 1 and task == "train":
            say(f"Saving at the end of this step.{' Ctrl-C again quits at once.' if number == signal.SIGINT else ''}")
        for rank in ranks:
            rank.send_signal(signal.SIGKILL if impatient else number)

    # Both files are in memory, since a URL in the order may hold a password, and reports must arrive on a full disk.
    with (
        tempfile.TemporaryDirectory(prefix="taxoscope-") as scratch,
        open(os.memfd_create("order"), "w") as orders,
        open(os.memfd_create("reports"), "a+b") as reports,
    ):
        fcntl.fcntl(reports, fcntl.F_SETFL, os.O_APPEND)
        own = {"task": task, "scratch": scratch, "parent": os.getpid(), "reports": reports.fileno()}
        print(json.dumps(order | own), file=orders, flush=True)
        with handling(forward):
            try:
                with stop_signals_held():
                    ranks += (
                        _start(rank, count, [orders.fileno(), reports.fileno(), *passed]) for rank in range(count)
                    )
                statuses = _wait(ranks, heard, seconds)
            finally:
                for rank in ranks:
                    rank.kill()
                    rank.wait()
        if heard.count(signal.SIGINT) > 1 and -signal.SIGKILL in statuses:
            raise Failed("Quit without saving. The same command resumes from the last checkpoint.")
        reports.seek(0)
        lines = [json.loads(line) for line in reports if line.endswith(b"\n")]
    _raise_cause(statuses, [line for line in lines if "result" not in line])
    return lines[0]["result"]
