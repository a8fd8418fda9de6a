"""What child processes need: a quick start, a share of the cores, and an end when their parent ends."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
BYSTANDERS: set[int] = set()  # children whose writing is no sign that this process is getting on
_PR_SET_PDEATHSIG = 1


def cores() -> int:
    """The cores that this process may use, which under Slurm is fewer than the node has."""
    return len(os.sched_getaffinity(0))


def bytes_written() -> int:
    """By this process and its descendants, so far."""
    import psutil

    written = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error, AttributeError):  # it has ended, or the kernel does not count
            written += 0 if process.pid in BYSTANDERS else process.io_counters().write_chars
    return written


def collect_seldom() -> None:
    """For a program, not a library: full garbage collections take a fifth of the time of importing torch and timm."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` dies, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Children started in this block hear no stop signal until they ask to."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave(status: int) -> NoReturn:
    """Exit without tearing down the interpreter, during which gloo's threads can abort a finished rank."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
