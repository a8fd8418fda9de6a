"""`taxoscope eval`: scoring a stored run, in one process."""

from typing import Any

from ..console import say
from ..errors import TaxoscopeError
from ..inference.stored import Description, load_model
from ..inference.survey.findings import Findings
from ..kernels.collectives import Ranks
from . import checkpoints
from .evaluation import Adaptation, evaluate
from .inputs import stored_loader
from .job import Job


def rescore(job: Job, adaptation: Adaptation | None) -> dict[str, Any]:
    """Score the final model or, if there is none yet, the newest checkpoint."""
    run, step = job.run, job.config.train.steps
    if run.model_file.exists():
        classifier, description = load_model(run.model_file)
    else:
        if not (step := checkpoints.newest_sound(run.checkpoints)):
            raise TaxoscopeError(f"{run.folder} has no checkpoint yet. Run its training command again.")
        say(f"{run.folder} is not finished. Scoring step {step:,} of {job.config.train.steps:,}.")
        description = Description(**run.record()["model"])
        classifier = description.build()
        weights = checkpoints.load(run.checkpoints, step).weights
        classifier.load_state_dict({name: weights[f"final.{name}"] for name in classifier.state_dict()})
    if description.tree and description.tree != (job.split.pools.tree and job.split.pools.tree.edges):
        raise TaxoscopeError(
            f"{job.shards.location} has another tree than {run.folder} was trained on. Pack it with that."
        )
    needs = [(job.split.scored, job.config.cache_views if adaptation else 1)]
    parents = Findings.load(run.survey_file).parents.tolist() if run.survey_file.exists() and description.tree else None
    if job.split.tree and not job.split.drawn and parents is None:
        needs.append((job.split.pools.unlabelled, 1))
    loader, estimate = stored_loader(job, classifier, description, needs), run.record()["estimate"]
    results = evaluate(classifier, loader, job.split, Ranks(), step, adaptation, parents).results
    return results | ({"estimate": estimate} if estimate else {})
