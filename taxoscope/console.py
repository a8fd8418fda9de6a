"""Messages and progress, on standard error and from the first rank only."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import ClassVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .placement import placement

LINE_SECONDS = 20  # between progress lines in a log file
SCORE_TITLES = {
    "all": "All",
    "seen": "Seen",
    "novel": "Novel",
    "nmi": "NMI",
    "ari": "ARI",
    "near_leaf_accuracy": "Near-leaf",
    "hierarchical_accuracy": "Hierarchical",
    "cpb": "CPB",
}


class Activity:
    """Of this process's progress bars, shown or not: how many are open, and how often one has moved."""

    bars = updates = 0
    spoke = time.monotonic()  # One clock serves all bars, so that a series of short ones is not silent.
    shown: ClassVar[list[Progress]] = []
    debugged = False  # a debugger has had the terminal, so a long pause is no stall


def printable(text: str) -> str:
    """Escape control characters, so that a file or class name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@cache
def _terminal() -> Console:
    """One for all bars, so that a sweep's appears under the training's."""
    return Console(stderr=True)


def is_first_rank() -> bool:
    return (placement() or os.environ).get("RANK", "0") == "0"


def say(text: str) -> None:
    Activity.spoke = time.monotonic()
    if is_first_rank():
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def yield_to_debugger() -> None:
    """Take the bars off the terminal, since they would be drawn over its prompt."""
    Activity.debugged = True
    for bar in reversed(Activity.shown):
        bar.stop()


@contextmanager
def _display(title: str, total: int, start: int) -> Iterator[Callable[[int, str], None]]:
    title = title[:1].upper() + title[1:]
    if total and sys.stderr.isatty() and is_first_rank() and not Activity.debugged:
        note = TextColumn("{task.fields[note]}", markup=False)
        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note
        with Progress(*columns, console=_terminal(), transient=True) as bar:
            task = bar.add_task(title, total=total, completed=start, note="")
            Activity.shown.append(bar)
            try:
                yield lambda done, text: bar.update(task, completed=done, note=text)
            finally:
                Activity.shown.remove(bar)
        return

    began = time.monotonic()

    def show(done: int, text: str) -> None:
        now = time.monotonic()
        if now - Activity.spoke >= LINE_SECONDS and total and done > start:
            left = timedelta(seconds=round((now - began) / (done - start) * (total - done)))
            say(f"{title} {done:,}/{total:,}, {left} left  {text}".rstrip())

    yield show


@contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(done, note)`. A terminal gets a bar, and a log gets a line now and then."""
    with _display(title, total, start) as display:

        def show(done: int, note: str) -> None:
            Activity.updates += 1
            display(done, note)

        Activity.bars += 1
        try:
            yield show
        finally:
            Activity.bars -= 1
