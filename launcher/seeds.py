"""One recipe over several seeds, in turn, each in a run folder of its own."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from ..console import say
from ..errors import Stopped, TaxoscopeError
from ..trainer import recipes
from ..trainer.job import Job
from ..trainer.tracking.comparison import summarise
from .environment import launched_ranks
from .plan import Plan
from .rank import train_as_rank
from .signals import handling, received

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group


def read_seeds(given: str | Iterable[int], overrides: recipes.Overrides) -> list[int]:
    """From `"0,1,2"` or `[0, 1, 2]`."""
    if "seed" in recipes.settings_in(overrides):
        raise TaxoscopeError("--seeds and seed= both set the seed. Leave one out.")
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else None
    if not (words := [str(part).strip() for part in ([] if parts is None else parts)]):
        raise TaxoscopeError(f"seeds={given!r} is not a list of seeds. Give one or more, as in seeds=[0, 1, 2].")
    for word in words:
        if not re.fullmatch(r"[0-9]{1,19}", word) or int(word) >= 2**63:
            raise TaxoscopeError(
                f"--seeds has {word!r}, which is not a seed. Give whole numbers from 0 and below 2**63, "
                "with commas between them, as in --seeds 0,1,2."
            )
    seeds = [int(word) for word in words]
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise TaxoscopeError(f"--seeds repeats {repeated[0]}, which would make the same run again. Give each once.")
    return seeds


def _stop(_: int = 0) -> NoReturn:
    raise Stopped("Stopped between seeds. The same command resumes.")


def train_seeds(plan: Plan, train: Callable[[Job], dict[str, Any]]) -> dict[str, Any]:
    """`train` does one job on this machine. A signal that comes too late to stop its own seed stops the next."""
    earlier, results = len(received), []

    def unless_stopped(number: int, group: "Group", told_to_stop: Callable[[], bool]) -> Job:
        if any(group.control.exchange(len(received) > earlier)):
            _stop()
        return plan.opened_by(number, group, told_to_stop)

    # A launcher's ranks must stop together, so each waits until they next meet.
    with handling((lambda _: None) if launched_ranks() else _stop):
        for number, (config, run) in enumerate(zip(plan.configs, plan.runs, strict=True)):
            if len(received) > earlier and not launched_ranks():
                _stop()
            say(f"Seed {config.seed}, {number + 1} of {len(plan.runs)}, in {run.folder}.")
            if launched_ranks():
                results.append(train_as_rank(partial(unless_stopped, number), run.folder))
            else:
                results.append(train(plan.jobs()[number]))
    return {
        "seeds": [config.seed for config in plan.configs],
        "runs": [str(run.folder) for run in plan.runs],
        "results": results,
        **summarise(results),
    }
