"""What Taxo-GCD's inner step does at test time, as the paper states it and in other forms. Nothing is chosen by this.

python -m benchmarks.inner_step TAXOGCD_RUN
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from taxoscope.data.loading.loader import Loader
from taxoscope.evaluation.scores import score
from taxoscope.inference.stored import load_model
from taxoscope.kernels.collectives import Ranks
from taxoscope.methods.gcd.losses import TEACHER_END
from taxoscope.methods.method import Weights
from taxoscope.trainer.inputs import stored_loader
from taxoscope.trainer.job import Job, reopen

from .measuring import report

BATCH, STATED = 256, 1e-4


class Variant(NamedTuple):
    rate: float
    steps: int = 1
    part: str = ""  # how the names of the weights that adapt begin
    cumulative: bool = False


VARIANTS = {
    "none": Variant(0),
    "as stated": Variant(STATED),
    "five steps": Variant(STATED, steps=5),
    "cumulative": Variant(STATED, cumulative=True),
    "sums, not means": Variant(STATED * 2 * BATCH),
    "sums, five steps": Variant(STATED * 2 * BATCH, steps=5),
    "sums, cumulative": Variant(STATED * 2 * BATCH, cumulative=True),
    "rate 0.003": Variant(0.003),
    "rate 1": Variant(1),
    "rate 1, the block alone": Variant(1, part="last."),
    "rate 1, the prototypes alone": Variant(1, part="prototypes"),
}


def open_run(folder: str, views: int) -> tuple[Job, Any, Loader]:
    job = reopen(Path(folder), None)
    network, description = load_model(job.run.model_file)
    return job, network, stored_loader(job, network, description, [(job.split.scored, views)])


def _length(weights: Weights) -> float:
    return float(torch.stack([weight.norm() for weight in weights.values()]).norm())


def _gradient(network: Any, tokens: Any, weights: Weights) -> Weights:
    """`network` steps at a rate of 1."""
    start, rows = {name: weight.detach().requires_grad_() for name, weight in weights.items()}, len(tokens) // 2
    with torch.enable_grad():
        stepped = network.inner_step(network.embed(tokens, start, Ranks(), [rows]), start, TEACHER_END, Ranks(), False)
    return {name: weights[name] - stepped[name] for name in weights}


@torch.no_grad()
def main(folder: str) -> None:
    job, network, loader = open_run(folder, views=2)
    network.settings, split = network.settings.model_copy(update={"inner_lr": 1.0}), job.split
    trained, order = network.weights(), np.random.default_rng(0).permutation(len(split.scored))
    carried, moves = dict.fromkeys(VARIANTS, trained), dict.fromkeys(VARIANTS, 0.0)
    answers: dict[str, list[Tensor]] = {name: [] for name in VARIANTS}
    for _, views in loader.scan(split.scored[order], network.adaptation_views, "adaptation", BATCH):
        centre, pair = network.backbone.trunk(views[0]), network.backbone.trunk(views[1:].flatten(0, 1))
        first = _gradient(network, pair, trained)
        for name, (rate, steps, part, cumulative) in VARIANTS.items():
            weights = carried[name]
            for _ in range(steps):
                slope = first if weights is trained else _gradient(network, pair, weights)
                weights = {key: weight - rate * key.startswith(part) * slope[key] for key, weight in weights.items()}
            carried[name] = weights if cumulative else trained
            moves[name] = _length({key: weights[key] - trained[key] for key in trained}) / _length(trained)
            answers[name].append(torch.func.functional_call(network.learner, weights, (centre, False))[2].argmax(dim=1))
    chosen = {name: torch.cat(found).cpu().numpy() for name, found in answers.items()}
    for name, found in chosen.items():
        confusion = np.zeros((len(split.classes), job.config.class_count), np.int64)
        np.add.at(confusion, (split.truth[order], found), 1)
        scores = score(confusion, len(split.pools.known), split.protocol)
        changed = 100 * float((found != chosen["none"]).mean())
        report(
            {"step": name, "moved": moves[name], "changed": changed, **{k: scores[k] for k in ("all", "seen", "novel")}}
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
