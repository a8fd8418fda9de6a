"""`taxoscope eval`: scoring a stored run, in one process."""

from typing import Any

import torch

from ..console import say
from ..errors import TaxoscopeError
from ..inference.stored import Description, load_model
from ..kernels.collectives import Ranks
from . import checkpoints
from .evaluation import Adaptation, evaluate
from .hardware import use_bfloat16
from .inputs import fill_cache, make_loader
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
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    classifier.to(device).backbone.mixed_precision = use_bfloat16(job.config.train.precision, device)
    loader = make_loader(job, device, Ranks())
    loader.side = description.decoded_side
    needs = [(job.split.scored, job.config.cache_views if adaptation else 1)]
    if job.split.tree and not job.split.drawn:
        needs.append((job.split.pools.unlabelled, 1))
    if cache := fill_cache(job, loader, classifier.backbone, needs):
        cache.open()
        loader.cached = cache
    return evaluate(classifier, loader, job.split, Ranks(), step, adaptation).results
