"""What a run leaves for people to read: its tables and its report, with every correction in them."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..console import warn
from ..data.faults import Faults
from ..data.sources.tables import write_table
from ..errors import TaxoscopeError
from ..inference.assigning import Assigned, guess_all
from ..inference.mixed import MIXED
from ..inference.report.cards import thumbnails
from ..inference.report.page import write_page
from ..inference.report.subject import Doubt, Subject
from ..inference.stored import Description, load_categoriser
from ..kernels.collectives import ALONE
from ..records.publishing import publishing
from ..records.rounds import DiscoveryRun
from ..trainer.inputs import stored_loader
from ..trainer.job import Job, reopen
from .annotations.corrections import Corrections, current_answers
from .annotations.replay import Assignments
from .annotations.tables import publish_answers
from .originals import noted_places

THUMBNAILS_AHEAD = 5_000  # photos. Of up to so many all get one, since the next round's report will show others.


def _corrected(subject: Subject, current: Assignments) -> Subject:
    """Return `subject` with the current answer in place of the model's. Named categories come before new ones."""
    round, assigned = current.round, subject.assigned
    shown = {*current.of_model.tolist(), *np.flatnonzero(current.sizes).tolist()}
    order = sorted(sorted(shown), key=current.is_new)
    places, names = np.zeros(len(current.names), int), [current.names[number] for number in order]
    places[order] = np.arange(len(order))
    joined = np.eye(len(order), dtype=int)[places[current.of_model]]  # (the model's categories, the current ones)

    tallies = dict(subject.tallies) | {"images_target": subject.tallies["images_target"] @ joined}
    for key in [key for key in tallies if key.startswith("affinity_")]:
        tallies[key] = (joined / joined.sum(axis=0).clip(1)).T @ tallies[key]
    unmoved = current.category == current.of_model[assigned.answers.category]
    assigned = assigned._replace(
        answers=assigned.answers._replace(category=places[current.category], confidence=current.confidence),
        labelled=current.labelled,
        strength=np.where(unmoved, assigned.strength, -np.inf),
        subgroup=np.where(unmoved, assigned.subgroup, -1),
        centroids=joined.T @ assigned.centroids,
    )
    known = [name for number, name in zip(order, names, strict=True) if not current.is_new(number)]
    placed = dict(zip(round.names, round.model.placed.tolist(), strict=True))
    return subject._replace(
        description=subject.description.model_copy(
            update={"categories": names, "known": known, "taxonomy": current.edges()}
        ),
        assigned=assigned,
        tallies=tallies,
        doubts=[Doubt(n, places[current.category[n]], places[other], p) for n, (other, p) in current.doubts.items()],
        mixed=np.isin(order, current.became[round.mixed >= MIXED]),
        placed={name: chance for name, chance in placed.items() if chance >= 0 and name not in current.moves},
        suggestions={current.names[number]: own for number, own in current.suggestions.items()},
        paths=current.paths,
    )


def write_report(run: DiscoveryRun, subject: Subject, current: Assignments) -> None:
    """The report is sent to others, so it names folders without saying where they are."""
    origin, folder = next(iter(noted_places(run)), None), run.folder.resolve().name
    title, commands = Path(origin).name if origin else folder, []
    if origin and run.mark_file.exists():
        commands = [
            shlex.join(["taxoscope", *words]) for words in (["review", folder], ["discover", title, "--run", folder])
        ]
    subject = subject._replace(title=title, round=current.round.number, commands=commands)
    with publishing(run.report_file) as scratch:
        write_page(scratch, _corrected(subject, current))


def write_outputs(
    run: DiscoveryRun, job: Job, description: Description, assigned: Assigned, results: Mapping[str, Any]
) -> None:
    """Write all that a round leaves for people. Tables that were edited while it ran count as corrections of it."""
    corrections = Corrections(run)
    try:
        corrections.take_tables()
    except TaxoscopeError as error:
        warn(f"a table was edited during the round, and is not used. {error}")
    corrections.save()
    publish_answers(run, current := corrections.current)
    if job.shards.manifest.skipped:
        with publishing(run.skipped_file) as scratch:
            write_table(scratch, ("path", "reason"), job.shards.manifest.skipped.items())
    if current.doubts:
        warn(f"{len(current.doubts):,} given labels look doubtful. They were kept, and {run.doubts_file} lists them.")
    if len(assigned.ids) <= THUMBNAILS_AHEAD:
        thumbnails(job.shards, assigned.ids)
    about = job.config.recipe, job.shards, job.split, description, assigned, results, run.tallies()
    write_report(run, Subject("", *about), current)


def report(run: DiscoveryRun) -> None:
    """Write the report of a finished run anew, from the round that its current answer rests on."""
    run.require_round("the report")
    current = current_answers(run)
    job, model = reopen(current.round.run.folder, run.data), current.round.model
    classifier, description = load_categoriser(job.run.model_file)
    loader = stored_loader(job, classifier, description, [(np.arange(len(job.shards.index)), 1)])
    assigned = guess_all(classifier, description, loader, ALONE, Faults(model.quality, model.copy_of))
    about = job.config.recipe, job.shards, job.split, description, assigned, job.run.results(), job.run.tallies()
    write_report(run, Subject("", *about), current)
