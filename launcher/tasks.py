"""What ranks do together once they have met. Each task returns what its command does."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..console import is_first_rank, say
from ..data.shards.locating import Data
from ..data.shards.workers import ALONE
from ..errors import Stopped
from ..records.config import validate
from ..trainer.job import Job, prepare, reopen
from ..trainer.tracking.process import tracked
from .plan import stop_at_once, team_of
from .signals import handling

if TYPE_CHECKING:
    from ..trainer.ranks.group import Group

ToldToStop = Callable[[], bool]  # whether this rank has had a stop signal
Task = Callable[["Group", ToldToStop], Any]
Opening = Callable[["Group", ToldToStop], Job]


def already_finished(job: Job) -> bool:
    """If so, MLflow is given whatever it lacks."""
    if finished := job.run.finished:
        with tracked(job.run, job.config.tracking, enabled=is_first_rank()):
            say(f"{job.run.folder} is already finished.")
    return finished


def opened_by_first(opening: Callable[["Group"], Job], group: "Group", told_to_stop: ToldToStop) -> Job:
    """Call an `opening` in which the first rank works and the others wait, so that the first may stop at any point."""
    with handling(stop_at_once) if group.first else nullcontext():
        group.control.on_first(lambda: told_to_stop() and stop_at_once())
        return opening(group)


def training(opening: Opening, group: "Group", told_to_stop: ToldToStop) -> dict[str, Any]:
    """Only the first rank looks at how far the run is: on NFS the others may not yet see what it has written."""
    from ..discovery.clustering import counted
    from ..discovery.pipeline import run_round
    from ..trainer.sizing import within_memory
    from ..trainer.training import train

    job = opening(group, told_to_stop)
    if not group.control.on_first(partial(already_finished, job)):
        counting = counted if job.config.classes == "auto" else None
        work = run_round if job.config.method.needs_guide else partial(train, counting=counting)
        within_memory(partial(work, job, group, told_to_stop), job, group)
    return group.control.on_first(job.run.results)


def estimating(opening: Opening, group: "Group", told_to_stop: ToldToStop) -> dict[str, Any]:
    from ..discovery.clustering import counting_seconds
    from ..trainer.dry_run import estimate_run
    from ..trainer.sizing import within_memory

    say((job := opening(group, told_to_stop)).summary())
    estimate = within_memory(lambda: estimate_run(job, group, counting_seconds(job, group)), job, group)
    return {"split": job.split.record(), **estimate}


def ordered(job: Job, data: str) -> dict[str, Any]:
    """Return what `from_order` needs to open `job` in another process."""
    index = job.shards.index_folder and str(job.shards.index_folder)
    return {"config": job.config.model_dump(mode="json"), "data": data, "index": index, "run": str(job.run.folder)}


def from_order(order: dict[str, Any], group: "Group", _: ToldToStop) -> Job:
    data = Data(order["data"], order["index"] and Path(order["index"]))
    return prepare(validate(order["config"], importing=True), data, Path(order["run"]), group.ranks.count)


def _give_up(_: int = 0) -> NoReturn:
    raise Stopped("Stopped before the end. Run the same command again.")


def scoring(order: dict[str, Any], group: "Group | None", told_to_stop: ToldToStop = lambda: False) -> dict[str, Any]:
    """`order` has the arguments of `evaluate`, and says if any tars are `indexed` already.

    Without a group, this process does all the work.
    """
    with handling(_give_up) if group else nullcontext():
        team = team_of(group, told_to_stop) if group and not order.get("indexed") else ALONE
        job = reopen(Path(order["run"]), order["data"], team)
        from ..evaluation.scoring import Adaptation
        from ..trainer.rescoring import rescore

        adaptation = order["adaptation"] and Adaptation(order["adaptation"], job.config.train.batch_size)
        return rescore(job, adaptation, order["trust_code"], group)


def predicting(order: dict[str, Any], group: "Group", told_to_stop: ToldToStop) -> None:
    """`order` has the arguments of `predict`."""
    from ..discovery.models import current_model
    from ..inference.predictor import Predictor

    with handling(_give_up):
        model_file, overlay = current_model(Path(order["run"]))
        predictor = Predictor(model_file, order["trust_code"], group.device, team_of(group, told_to_stop), overlay)
        predictor.write(order["images"], order["out"], adapt=order["adapt"], skip_bad=order["skip_bad"])
        group.control.exchange(None)  # Launchers kill the rest when one rank ends, and the first is still writing.


def task_of(order: dict[str, Any]) -> Task:
    """Return the task that a command has ordered from the ranks that it started."""
    opening = partial(from_order, order)
    tasks: dict[str, Task] = {
        "train": partial(training, opening),
        "estimate": partial(estimating, opening),
        "eval": partial(scoring, order),
        "predict": partial(predicting, order),
    }
    return tasks[order["task"]]
