"""Gathering what a run's `report.html` shows."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.ids import Ids
from ..errors import TaxoscopeError
from ..inference.answers import Answerer
from ..inference.assigning import Assigned, assign_images
from ..inference.report.page import write_page
from ..inference.report.subject import Doubt, Subject
from ..inference.stored import Description, load_categoriser
from ..kernels.collectives import Ranks
from ..records.publishing import publishing
from .inputs import stored_loader
from .job import Job

MOST_IMAGES = 10_000  # in a report, unless the job names its own


def _sample(job: Job) -> Ids:
    """Of the scored images, or else of all."""
    ids = job.split.scored if len(job.split.scored) else np.arange(len(job.shards.index))
    return np.sort(ids[job.shards.index["digest"][ids].argsort(kind="stable")[:MOST_IMAGES]])


def write_report(
    job: Job, description: Description, assigned: Assigned, results: Mapping[str, Any], doubts: Sequence[Doubt]
) -> None:
    run, commands = job.run, []
    if job.origin and run.input_file.exists():
        folder = str(run.folder.resolve())
        commands = [
            shlex.join(["taxoscope", *words])
            for words in (["review", folder], ["discover", job.origin, "--run", folder])
        ]
    about = Path(job.origin or run.folder.resolve()).name, job.config.recipe, run.round, job.shards, job.split
    with publishing(run, run.report_file) as scratch:
        write_page(scratch, Subject(*about, description, assigned, results, run.tallies(), doubts, job.guide, commands))


def report(job: Job, doubts: Sequence[Doubt], trust_code: bool) -> None:
    if not job.run.finished:
        raise TaxoscopeError(f"{job.run.folder} is not finished. Run its command again first.")
    classifier, description = load_categoriser(job.run.model_file, trust_code)
    ids = job.assigned if len(job.assigned) else _sample(job)
    loader = stored_loader(job, classifier, description, [(ids, 1)])
    assigned = assign_images(classifier, Answerer(description), loader, ids, Ranks(), job.faults, job.rejected)
    write_report(job, description, assigned, job.run.results(), doubts)
