"""Sharing files among the cores of one rank or of all, with one progress bar and one outcome."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

from ...console import progress
from ...errors import BY_STATUS, Failed, Stopped, TaxoscopeError, explained, some
from ...processes import cores, die_with, stop_signals_held

T = TypeVar("T")
Advance = Callable[[int], None]  # adds to the work that is done
POLL_SECONDS = 0.2
STUCK_SECONDS = 1800  # without progress on any rank. The watchdog cannot tell, since the ranks keep talking.


class Team(NamedTuple):
    """The ranks that open data together. Each makes the same calls in the same order."""

    rank: int = 0
    size: int = 1
    workers: int | None = None  # processes of this rank; by default one for each core
    exchange: Callable[[Any], list[Any]] = lambda message: [message]
    told_to_stop: Callable[[], bool] = lambda: False

    def obey(self) -> None:
        if self.told_to_stop():
            raise Stopped("Stopped before the data was ready. The same command resumes.")

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result, which must suit JSON. All ranks raise an error that any of them met."""
        if self.size == 1:
            self.obey()
            return [work()]
        try:
            with explained():
                self.obey()
                message: dict[str, Any] = {"result": work()}
        except TaxoscopeError as error:
            message = {"error": str(error), "status": error.status}
        messages = self.exchange(message)
        for message in messages:
            if "error" in message:
                raise BY_STATUS[message["status"]](message["error"])
        return [message["result"] for message in messages]

    def on_first(self, work: Callable[[], T]) -> T:
        results: list[Any] = self.each(lambda: None if self.rank else work())
        return results[0]  # type: ignore[no-any-return]


ALONE = Team()


class _Shared(NamedTuple):
    work: Callable[[int, Advance], Any]
    done: Any  # a counter in shared memory
    running: Any  # a flag for each task, in shared memory


_shared: _Shared


def _start_worker(parent: int, shared: _Shared) -> None:
    global _shared
    _shared = shared
    die_with(parent)


def _advance(amount: int) -> None:
    with _shared.done.get_lock():
        _shared.done.value += amount


def _do(task: int) -> Any:
    _shared.running[task] = True
    result = _shared.work(task, _advance)
    _shared.running[task] = False
    return result


def in_parallel(
    title: str, names: Sequence[str], work: Callable[[int, Advance], T], total: int, team: Team = ALONE, unit: int = 1
) -> dict[int, T]:
    """Call `work` with the number of each of `names`, and return the results of this rank's share.

    The workers advance to `total` between them, which is shown in multiples of `unit`. They hear no stop signal, and
    are killed when this call ends, so whatever they write must be whole or absent.
    """
    if not names:
        return {}
    context = multiprocessing.get_context("fork")  # "spawn" would run a caller's unguarded script again
    shared = _Shared(work, context.Value("q", 0), context.RawArray("b", len(names)))
    mine, others = range(team.rank, len(names), team.size), set(multiprocessing.active_children())
    count = max(1, min(team.workers or cores(), len(mine)))
    pool = ProcessPoolExecutor(count, context, _start_worker, (os.getpid(), shared))

    pending = set[Future[T]]()

    def at_work() -> str:
        return some([name for name, running in zip(names, shared.running, strict=True) if running])

    def look() -> tuple[int, bool]:
        nonlocal pending
        finished, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
        try:
            for job in finished:
                job.result()
        except BrokenProcessPool:
            raise Failed(
                f"{'An' if title[0] in 'AEIOU' else 'A'} {title.lower()} process was killed at {at_work()}, as happens "
                "when memory runs out. The same command resumes. Give it more memory if this recurs."
            ) from None
        if pending and time.monotonic() - moved > STUCK_SECONDS:
            raise Failed(f"{title} {at_work()} has stalled. Check that its disk answers. The same command resumes.")
        return shared.done.get_obj().value, not pending  # without the lock, which a killed worker may hold

    try:
        with stop_signals_held():
            jobs = {task: pool.submit(_do, task) for task in mine}
        pending, reached, moved = set(jobs.values()), 0, time.monotonic()
        with progress(title if unit == 1 else f"{title} (MB)", -(-total // unit)) as show:
            while True:
                reports = team.each(look)
                if (done := sum(done for done, _ in reports)) > reached:
                    reached, moved = done, time.monotonic()
                show(min(done, total) // unit, "")
                if all(finished for _, finished in reports):
                    return {task: job.result() for task, job in jobs.items()}
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
