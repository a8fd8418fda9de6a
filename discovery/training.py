"""A rank's work in a run that starts from a survey: a round of `discover`, or any run with `classes=auto`."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from ..trainer.finishing import Model, mark_finished, store_model
from ..trainer.job import Job
from ..trainer.opening import opened
from ..trainer.ranks.group import Group
from .reporting import write_discoveries
from .sharing import keep_backbone
from .surveying import surveyed
from .untrained import untrained


def starts_from_survey(job: Job) -> bool:
    return job.config.method.needs_guide or job.config.classes == "auto"


def _model(job: Job, group: Group, start: int, told_to_stop: Callable[[], bool]) -> AbstractContextManager[Model]:
    if not job.config.train.steps:
        return untrained(job, group, told_to_stop)
    from ..trainer.training import trained  # with DeepSpeed, which takes seconds to import

    return trained(surveyed(job, group, told_to_stop), group, start, told_to_stop)


def survey_and_train(job: Job, group: Group, told_to_stop: Callable[[], bool]) -> None:
    with opened(job, group) as start, _model(job, group, start, told_to_stop) as model:
        description, results = store_model(model)
        if job.config.method.needs_guide:
            if group.first and job.run.input_file.exists():  # it is a round of `discover`, and may be followed by more
                cache = model.loader.cached
                keep_backbone(job.run, job.config, model.classifier.backbone, cache.name if cache else None)
            write_discoveries(model, description, results)
        mark_finished(model, results)
