"""What a run leaves for people to read: its assignments, its doubtful labels and its report."""

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..console import warn
from ..data.manifest import Ids
from ..data.tables import write_table
from ..errors import TaxoscopeError
from ..inference.answers import Answerer, write_assignments
from ..inference.census import Census, take_census
from ..inference.report.page import write_page
from ..inference.report.subject import Doubt, Subject
from ..inference.stored import Description, load_categoriser
from ..inference.survey.findings import Findings
from ..kernels.collectives import Ranks
from .inputs import stored_loader
from .job import Job

MOST_IMAGES = 10_000  # in the report of a run of `train`


def census_ids(job: Job) -> Ids:
    """Every photo of `discover`. Of another run, a sample of the scored images, or else of all."""
    everything = np.arange(len(job.shards.index))
    if job.config.method.name == "discover":
        return everything
    ids = job.split.scored if len(job.split.scored) else everything
    return np.sort(ids[job.shards.index["digest"][ids].argsort(kind="stable")[:MOST_IMAGES]])


def _doubts(job: Job) -> list[Doubt]:
    rows = Findings.load(job.run.survey_file).doubts.tolist() if job.run.survey_file.exists() else []
    labels = job.split.pools.labels
    doubts = [Doubt(int(image), int(labels[int(image)]), int(other), certainty) for image, other, certainty in rows]
    return sorted(doubts, key=lambda doubt: -doubt.confidence)


def _write_report(job: Job, description: Description, census: Census, results: Mapping[str, Any]) -> None:
    with np.load(job.run.tallies_file, allow_pickle=False) as stored:
        tallies = dict(stored)
    title, rounds = job.run.folder.resolve().name, len(job.run.earlier()) + 1
    data, recipe = (job.shards, job.split), job.config.recipe
    write_page(
        job.run.report_file, Subject(title, recipe, rounds, *data, description, census, results, tallies, _doubts(job))
    )


def write_discoveries(job: Job, description: Description, census: Census, results: Mapping[str, Any]) -> None:
    run, names, doubts = job.run, description.categories, {doubt.image: doubt for doubt in _doubts(job)}
    rows = Answerer(description).assignments(job.shards.paths(), census.answers)
    write_assignments(run.issued_file, sorted(rows, key=lambda row: row["path"]))
    shutil.copyfile(run.issued_file, run.assignments_file)
    paths = {image: path for image, path in enumerate(job.shards.paths()) if image in doubts}
    cells = [(paths[d.image], names[d.label], names[d.suggestion], f"{d.confidence:.4f}") for d in doubts.values()]
    write_table(run.doubts_file, ("path", "label", "suggestion", "confidence"), cells)
    if job.shards.manifest.skipped:
        write_table(run.skipped_file, ("path", "reason"), job.shards.manifest.skipped.items())
    if doubts:
        warn(f"{len(doubts):,} given labels look doubtful. They were kept, and {run.doubts_file} lists them.")
    _write_report(job, description, census, results)


def report(job: Job) -> None:
    if not job.run.finished:
        raise TaxoscopeError(f"{job.run.folder} is not finished. Run its command again first.")
    classifier, description = load_categoriser(job.run.model_file)
    ids = census_ids(job)
    loader = stored_loader(job, classifier, description, [(ids, 1)])
    census = take_census(classifier, Answerer(description), loader, ids, Ranks())
    _write_report(job, description, census, job.run.results())
