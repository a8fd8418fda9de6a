"""Fit the survey's three small logistic models, on tuning tasks: other seeds than are ever reported.

python -m benchmarks.weights CALTECH_SHARDS CIFAR100_SHARDS CUB_SHARDS [distinctness] [confidence] [placement]

Each is fitted to what the survey does with today's weights, so a large change calls for a second pass.
"""

import sys
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.methods.survey import confidence, distinctness, placement
from taxoscope.methods.survey.calibration import fit_logistic
from taxoscope.methods.survey.head import metric_width
from taxoscope.methods.survey.memory import recall
from taxoscope.methods.survey.metric import Metric
from taxoscope.methods.survey.mixture import temperature

from .discovery import belongs, confusion, later_batch, surveyed
from .measuring import report
from .tasks import Pool, Task, open_pools, suite, unlike

SHAPES = ["long", "even", "rare", "tail", "long_none", "long", "none", "few", "rare", "many", "small", "tiny"]
Examples = Iterator[tuple[Tensor, Tensor]]


def tuning_tasks(pools: dict[str, Pool]) -> list[Task]:
    others = [("blobs", 24), ("digits", 8), ("broad", 8)]
    tasks = [unlike(pools["cifar"], source, 1000 + seed) for source, count in others for seed in range(count)]
    return [*suite(pools, SHAPES, range(1000, 1096)), *tasks]


def of_distinctness(task: Task) -> Examples:
    """Is each of a stage's three weakest groups the main part of a novel class?"""
    labels, metric = (
        torch.from_numpy(task.labels),
        Metric(task.features, metric_width(task.features.shape[1], task.known)),
    )
    rows = F.normalize(metric.centred @ metric.projection(torch.full_like(labels, -1)))
    pruning = distinctness.Pruning(rows, labels, task.known, temperature(rows, labels))
    for choices, odds in pruning.path():
        if 0 < len(odds) <= 2 * len(task.classes) + 5 - task.known:
            counts = confusion(task.truth, choices.numpy())
            main, most = counts.argmax(axis=0), counts.max(axis=0)
            real = (main >= task.known) & (counts.argmax(axis=1)[main] == np.arange(len(main)))
            real &= (most >= 2) & (3 * most >= counts.sum(axis=0))
            yield pruning.terms(choices)[odds.argsort()[:3]], torch.from_numpy(real[task.known :])[odds.argsort()[:3]]


def of_confidence(task: Task) -> Examples:
    """Does each unlabelled image belong with most of its category? A few of classes that the task lacks do not."""
    head, memory = (found := surveyed(task)).head, found.memory
    unseen = (
        task.pool.features[later_batch(task)["unseen"][: len(task.truth) // 40]] if task.pool else task.features[:0]
    )
    rows = F.normalize((torch.cat([task.features, unseen]) - head.centre) @ head.projection)
    cosines = rows @ head.prototypes.T
    terms, chosen = confidence.terms(memory, recall(memory, rows), head.sharpness * cosines + head.log_prior, cosines)
    own, later = terms.tensor_split([len(task.truth)])
    yield own[task.labels < 0], torch.from_numpy(belongs(task, chosen[: len(own)].int().argmax(dim=1).numpy()))
    yield later, torch.zeros(len(later), dtype=torch.bool)


def of_placement(task: Task) -> Examples:
    """Does each new category's main class lie under each node? The tree is whole, or has only the known branches."""
    if not (task.pool and task.pool.tree) or task.known == len(task.classes):
        return
    whole, known, found = task.pool.tree, tuple(task.classes[: task.known]), surveyed(task)
    main = confusion(task.truth, found.targets.argmax(dim=1).numpy()).argmax(axis=0)
    cosines = placement.likeness(found.head.centroids[: found.targets.shape[1]], task.known)
    above = {name: {whole.names[node] for node in whole.paths[whole.index[name]]} for name in task.classes}
    lineage = set().union(*(above[name] for name in known))
    for tree in whole.keeping(known), Taxonomy([edge for edge in whole.edges if edge[1] in lineage]):
        members, shape = placement.branches(tree, known)
        nodes = [node for node in members.any(dim=0).nonzero()[:, 0].tolist() if node and tree.names[node] not in known]
        for category in range(task.known, len(main)):
            under = torch.tensor([tree.names[node] in above[task.classes[main[category]]] for node in nodes])
            yield placement.terms(cosines[category], members[:, nodes], shape[nodes]), under


MODELS = {
    "distinctness": (distinctness.WEIGHTS, of_distinctness),
    "confidence": (confidence.WEIGHTS, of_confidence),
    "placement": (placement.WEIGHTS, of_placement),
}


def fit(name: str, tasks: list[Task]) -> dict[str, float]:
    names, examples = MODELS[name]
    terms, outcomes = map(torch.cat, zip(*(pair for task in tasks for pair in examples(task)), strict=True))
    weights = fit_logistic(terms, outcomes, torch.zeros(len(names)), 0.3)
    return {name: round(weight, 2) for name, weight in zip(names, weights.tolist(), strict=True)}


if __name__ == "__main__":
    tasks = tuning_tasks(open_pools(*sys.argv[1:4], tuning=True))
    for name in sys.argv[4:] or MODELS:
        report({name: fit(name, tasks)})
