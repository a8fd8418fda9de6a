"""One launch of a run, on one rank: open it or resume it, train, and store the results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from ..kernels.operators import choose
from .assembly import make_loop, make_method, training_loader
from .finishing import Model, mark_finished, store_model
from .job import Job
from .opening import opened, record_launch
from .ranks.group import Group
from .tracking.process import tracked
from .tracking.system import monitored


@contextmanager
def trained(job: Job, group: Group, start: int, told_to_stop: Callable[[], bool]) -> Iterator[Model]:
    """Do the steps after `start`. MLflow follows the run until the block ends."""
    operators = choose(group.device)
    method = make_method(job, group, operators)
    loop = make_loop(job, group, method, start, training_loader(job, group, method, told_to_stop))
    group.control.on_first(lambda: record_launch(loop.model, operators.name, start))
    with tracked(job.run, job.config.tracking, enabled=group.first):
        with monitored(job.run, group) if job.config.tracking.enabled else nullcontext():
            loop.run(start, told_to_stop)
        yield loop.model


def train(
    job: Job,
    group: Group,
    told_to_stop: Callable[[], bool],
    counting: Callable[[Job, Group, Callable[[], bool]], Job] | None = None,
) -> None:
    """`counting` settles the number of classes of a job that leaves it open."""
    with opened(job, group) as start:
        job = counting(job, group, told_to_stop) if counting else job
        with trained(job, group, start, told_to_stop) as model:
            mark_finished(model, store_model(model)[1])
