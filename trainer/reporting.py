"""The report of a finished run of `train`."""

import numpy as np

from ..errors import TaxoscopeError
from ..inference.answers import Answerer
from ..inference.assigning import assign_images
from ..inference.report.page import write_page
from ..inference.report.subject import Subject
from ..inference.stored import load_categoriser
from ..kernels.collectives import ALONE
from ..records.publishing import publishing
from .inputs import stored_loader
from .job import Job

MOST_IMAGES = 10_000


def report(job: Job, trust_code: bool) -> None:
    """It shows a sample of the scored images, or else of all."""
    if not (run := job.run).finished:
        raise TaxoscopeError(f"{run.folder} is not finished. Run its command again first.")
    classifier, description = load_categoriser(run.model_file, trust_code)
    ids = job.split.scored if len(job.split.scored) else np.arange(len(job.shards.index))
    ids = np.sort(ids[job.shards.index["digest"][ids].argsort(kind="stable")[:MOST_IMAGES]])
    loader = stored_loader(job, classifier, description, [(ids, 1)])
    assigned = assign_images(classifier, Answerer(description), loader, ids, ALONE, None)
    about = job.config.recipe, job.shards, job.split, description, assigned, run.results(), run.tallies()
    with publishing(run.report_file) as scratch:
        write_page(scratch, Subject(run.folder.resolve().name, *about))
