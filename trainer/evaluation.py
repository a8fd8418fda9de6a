"""Scoring a classifier. This is the only place that hidden labels reach."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..console import progress, say
from ..data.augment.views import Views
from ..data.loader import Loader
from ..data.pixels import square_side, upload
from ..data.split import Split
from ..errors import TaxoscopeError
from ..inference.stored import Description, load_model
from ..kernels.collectives import Ranks
from ..methods.method import Classifier
from . import checkpoints
from .hardware import decode_workers, use_bfloat16
from .job import Job
from .scores import score

IMAGES = "images_"  # prefix of the tallies of (true class, prototype) at each level


class Evaluation(NamedTuple):
    results: dict[str, Any]
    tallies: dict[str, np.ndarray]  # what the pictures are drawn from


def make_loader(job: Job, device: torch.device, ranks: Ranks) -> Loader:
    config = job.config
    side = square_side(config.model.image_size, job.shards.manifest.longest_side)
    views = Views(config.augment, config.model.image_size)
    return Loader(
        job.shards,
        job.split.pools,
        views,
        side,
        config.seed,
        device,
        ranks.index,
        ranks.count,
        decode_workers(),
    )


@torch.no_grad()
def evaluate(classifier: Classifier, loader: Loader, split: Split, ranks: Ranks, step: int) -> Evaluation:
    size, device = loader.views.size, loader.device
    counts = {
        level: torch.zeros(len(split.classes), scores.shape[1], dtype=torch.int64, device=device)
        for level, scores in classifier(torch.zeros(1, 3, size, size, device=device)).items()
    }
    with progress("Scoring", len(split.scored)) as show:
        done = 0
        for ids, views in loader.scan(split.scored, ("centre",), "evaluation"):
            truth = upload(split.truth[split.scored.searchsorted(ids)], device)
            for level, scores in classifier(views[0]).items():
                counts[level].index_put_((truth, scores.argmax(dim=1)), torch.ones_like(truth), accumulate=True)
            done += len(ids) * ranks.count
            show(min(done, len(split.scored)), "")
    tallies = {IMAGES + level: ranks.sum(table).cpu().numpy() for level, table in counts.items()}
    results = {
        "protocol": split.protocol,
        **score(tallies[IMAGES + "target"], len(split.pools.known), split.protocol),
        "scored_on": split.scored_on,
        "images": len(split.scored),
        "split_hash": split.hash,
        "step": step,
    }
    tallies |= {f"affinity_{level}": table.cpu().numpy() for level, table in classifier.affinities().items()}
    return Evaluation(results, tallies | {"classes": np.array(split.classes)})


def evaluate_stored(job: Job) -> dict[str, Any]:
    """Score a run's final model in this process or, if it has none yet, its newest checkpoint."""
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
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    classifier.backbone.mixed_precision = use_bfloat16(job.config.train.precision, device)
    loader = make_loader(job, device, Ranks())
    loader.side = description.decoded_side
    return evaluate(classifier.to(device), loader, job.split, Ranks(), step).results
