"""`taxoscope eval`: scoring a stored run."""

from contextlib import suppress
from typing import Any

import numpy as np

from ..console import say, warn
from ..data.ids import UNLABELLED
from ..data.split import HELD_OUT
from ..errors import TaxoscopeError
from ..evaluation.scoring import Adaptation, evaluate
from ..inference.self_check import estimate_results
from ..inference.stored import load_model, read_description
from ..kernels.collectives import ALONE
from .checkpoints import format as checkpoints
from .inputs import stored_loader
from .job import Job, reopen
from .ranks.group import Group


def _with_all_unseen(job: Job) -> Job:
    """Other shards that have no test split are scored whole, but for copies of the images that the run trained on."""
    own, started_on = None, job.run.record()["split"]["hash"]
    if job.split.scored_on != HELD_OUT or job.split.hash == started_on:
        return job
    with suppress(TaxoscopeError):
        own = reopen(job.run.folder, None)
    if own is None or own.split.hash != started_on:
        warn("the run's own shards are gone, so nothing tells which images it trained on. A random share is scored.")
        return job
    if (side := own.shards.manifest.longest_side) < job.shards.manifest.longest_side:
        warn(f"the run's images have at most {side} pixels a side. If they were shrunk, their originals count as new.")
    trained = own.shards.index["digest"][np.concatenate([own.split.pools.labelled, own.split.pools.unlabelled])]
    unseen = np.flatnonzero(~np.isin(job.shards.index["digest"], trained) & (job.shards.index["label"] != UNLABELLED))
    if not len(unseen):
        raise TaxoscopeError(f"The run trained on every image in {job.shards.location}. Give --data other images.")
    return job._replace(split=job.split.scoring(job.shards, unseen, "images outside the training set"))


def rescore(job: Job, adaptation: Adaptation | None, trust_code: bool, group: Group | None) -> dict[str, Any]:
    """Score the final model or, if there is none yet, the newest checkpoint."""
    job = _with_all_unseen(job)
    run, step = job.run, job.config.train.steps
    if run.model_file.exists():
        classifier, description = load_model(run.model_file, trust_code)
    else:
        if not (step := checkpoints.newest_sound(run.checkpoints)):
            raise TaxoscopeError(f"{run.folder} has no checkpoint yet. Run its training command again.")
        say(f"{run.folder} is not finished. Scoring step {step:,} of {job.config.train.steps:,}.")
        weights = checkpoints.load(run.checkpoints, step).weights
        description = read_description(run.record()["model"], run.record_file, weights)
        classifier = description.build(run.folder, trust_code)
        own = {name.removeprefix("final."): weight for name, weight in weights.items() if name.startswith("final.")}
        classifier.load_state_dict(own)
    if description.tree and description.tree != (job.split.pools.tree and job.split.pools.tree.edges):
        raise TaxoscopeError(
            f"{job.shards.location} has another tree than {run.folder} was trained on. Pack it with that."
        )
    augmented = adaptation and classifier.views_to_adapt() != ("centre",)
    needs = [(job.split.scored, job.config.method.cached_views() if augmented else 1)]
    parents = None
    if description.method.needs_guide and description.tree and description.taxonomy:  # Its clustering placed them.
        places = {child: parent for parent, child in description.taxonomy}
        parents = [places[name] for name in description.categories[len(description.known) :]]
    if job.split.tree and not job.split.drawn and parents is None:
        needs.append((job.split.pools.unlabelled, 1))
    loader, estimate = stored_loader(job, classifier, description, needs, group), run.record()["estimate"]
    results = evaluate(
        classifier, loader, job.split, group.ranks if group else ALONE, step, adaptation, parents
    ).results
    return results | estimate_results(estimate)
