"""What a round leaves for people to read: its assignments, its doubtful labels and its report."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..console import warn
from ..data.sources.tables import write_table
from ..inference.answers import Answerer, write_assignments
from ..inference.assigning import assign_images
from ..inference.report.cards import thumbnails
from ..inference.report.subject import Doubt
from ..inference.stored import Description
from ..records.publishing import publish_copy, publishing
from ..storage import parse_json
from ..trainer.finishing import Model
from ..trainer.job import Job
from ..trainer.reporting import write_report
from .edits import REJECTIONS
from .findings import Findings
from .originals import noted_places

THUMBNAILS_AHEAD = 5_000  # photos. Of up to so many all get one, since the next round's report will show others.


def _rejected(job: Job) -> dict[int, list[str]]:
    if not (file := job.run.photos / REJECTIONS).is_file():
        return {}
    names = parse_json(file.read_bytes(), file, 1).get("photos", {})
    return {image: names[path] for image, path in enumerate(job.shards.paths()) if path in names}


def with_findings(job: Job) -> Job:
    """`job`, with what its round's survey has settled. A job that is no round comes back as it is."""
    if not job.config.method.needs_guide:
        return job
    job = job._replace(assigned=np.arange(len(job.shards.index)), origin=next(iter(noted_places(job.run)), None))
    if not job.run.survey_file.exists():
        return job
    findings = Findings.load(job.run.survey_file)
    parents = findings.parents.tolist() if job.split.tree else None
    job = job._replace(guide=findings.guide(), novel_names=findings.names.tolist(), parents=parents)
    same_images = findings.faults and len(findings.faults.quality) == len(job.assigned)  # not so under `eval --data`
    faults = findings.faults if same_images else None
    return job._replace(faults=faults, quality_limits=findings.limits, rejected=_rejected(job))


def doubts_of(job: Job) -> list[Doubt]:
    """The given labels that the survey doubts, the likeliest mistake first."""
    rows = Findings.load(job.run.survey_file).doubts.tolist() if job.run.survey_file.exists() else []
    labels = job.split.pools.labels
    doubts = [Doubt(int(image), int(labels[int(image)]), int(other), certainty) for image, other, certainty in rows]
    return sorted(doubts, key=lambda doubt: -doubt.confidence)


def write_discoveries(model: Model, description: Description, results: Mapping[str, Any]) -> None:
    """All ranks assign the photos, and the first writes."""
    job, run, answerer, names = model.job, model.job.run, Answerer(description), description.categories
    assigned = assign_images(
        model.classifier, answerer, model.loader, job.assigned, model.group.ranks, job.faults, job.rejected
    )
    if not model.group.first:
        return
    doubts = {doubt.image: doubt for doubt in doubts_of(job)}
    rows = answerer.assignments(list(job.shards.paths()), assigned.answers, job.faults)
    write_assignments(run.issued_file, sorted(rows, key=lambda row: row["path"]))
    publish_copy(run, run.issued_file, run.assignments_file)
    paths = {image: path for image, path in enumerate(job.shards.paths()) if image in doubts}
    cells = [(paths[d.image], names[d.label], names[d.suggestion], f"{d.confidence:.4f}") for d in doubts.values()]
    with publishing(run, run.doubts_file) as scratch:
        write_table(scratch, ("path", "label", "suggestion", "confidence"), cells)
    if job.shards.manifest.skipped:
        with publishing(run, run.skipped_file) as scratch:
            write_table(scratch, ("path", "reason"), job.shards.manifest.skipped.items())
    if doubts:
        warn(f"{len(doubts):,} given labels look doubtful. They were kept, and {run.doubts_file} lists them.")
    if len(job.assigned) <= THUMBNAILS_AHEAD:
        thumbnails(job.shards, job.assigned)
    write_report(job, description, assigned, results, list(doubts.values()))
