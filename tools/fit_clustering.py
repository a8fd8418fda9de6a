"""Fit the three logistic models in `methods/clustering/tuning.py`, on seeds that no benchmark reports.

python -m tools.fit_clustering FIELDS OUT.json

FIELDS is as for `benchmarks.discovery`. OUT.json gets the weights that are fitted to every field, under `all`, and
under each field's name those that never saw it. The examples follow today's weights, so a large change needs
two passes.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.judging import belongs, confusion, meanings
from benchmarks.tasks import FIELDS, Pool, Task, field_of, open_pool, open_pools, suite, unlike
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.methods.clustering.calibration import memory_bank
from taxoscope.methods.clustering.counting import first_pieces, merging
from taxoscope.methods.clustering.graph import candidates_of, knn_graph, representatives, sums_by
from taxoscope.methods.clustering.metric import Metric
from taxoscope.methods.clustering.mixture import fit_mixture
from taxoscope.methods.clustering.model import predictions
from taxoscope.methods.clustering.pipeline import fit
from taxoscope.methods.clustering.placement import breadths, likeness, lineages, placement_terms
from taxoscope.methods.clustering.tuning import TUNING

SHAPES = ["long", "even", "rare", "tail", "long_none", "long", "none", "few", "rare", "many", "small", "even", "tail"]
CAUTION = 0.35  # is taken off the confidence's log-odds, so that 0.9 holds in a field that is harder than most
MODELS = ("distinctness", "confidence", "placement")


class Example(NamedTuple):
    model: str
    terms: dict[str, Tensor]
    outcomes: np.ndarray
    weights: np.ndarray | float = 1.0


def tuning_tasks(pools: dict[str, Pool], large: Pool) -> list[Task]:
    tasks = list(suite(pools, SHAPES, range(1000, 1000 + len(pools) * len(SHAPES))))
    unlabelled = [task._replace(known=0, labels=np.full_like(task.labels, -1)) for task in tasks[::6]]
    others = [
        unlike(pools["cifar"], kind, 1000 + n) for kind in ("blobs", "noise", "digits", "broad") for n in range(10)
    ]
    return [*tasks, *unlabelled, *others, *suite({"large": large}, ["even", "tail", "one", "one"], range(1200, 1212))]


def _placements(task: Task, chosen: np.ndarray, centroids: Tensor) -> Iterator[Example]:
    """Does each new category's main class lie under each node? The tree is whole, or has only the known branches."""
    whole, known = task.pool.tree, tuple(task.classes[: task.known])
    above = [{whole.names[node] for node in whole.paths[whole.index[name]]} for name in task.classes]
    lineage = set().union(*above[: task.known])
    for tree in whole.keeping(known), Taxonomy([edge for edge in whole.edges if edge[1] in lineage]):
        nodes = [
            n for n in lineages(tree, known).any(dim=0).nonzero()[:, 0].tolist() if n and tree.names[n] not in known
        ]
        shape = lineages(tree, known)[:, nodes], breadths(tree, known)[nodes]
        for main, cosines in list(zip(meanings(task, chosen), likeness(centroids, task.known), strict=True))[
            task.known :
        ]:
            under = np.array([tree.names[node] in above[main] for node in nodes], bool)
            yield Example("placement", placement_terms(cosines, *shape), under)


def examples(task: Task) -> Iterator[Example]:
    labels = torch.from_numpy(task.labels)
    kept = representatives(task.features, labels, candidates_of(task.features, TUNING), TUNING).unique()
    task = task._replace(features=task.features[kept], truth=task.truth[kept.numpy()], labels=task.labels[kept.numpy()])
    metric = Metric(task.features, candidates := candidates_of(task.features, TUNING), labels[kept], TUNING)
    head, memory, stage, nearest = fit(metric, candidates, labels[kept], None, TUNING)
    graph = knn_graph(F.normalize(metric.centred @ head.projection), labels[kept], candidates, TUNING)

    # Is a new category mostly of a novel class, and of another than its rival is? Large ones matter more.
    pieces = fit_mixture(graph, first_pieces(graph, task.known), 1, TUNING)
    for mixture, terms, odds, rivals, _ in merging(graph, pieces, task.known, 0, TUNING):
        if not len(odds) or odds.min() > 1.5:
            break
        if odds.median() > -4:
            main, sizes = meanings(task, mixture.assignments.numpy()), mixture.sizes[task.known :].numpy()
            distinct = (main[task.known :] >= task.known) & (main[task.known :] != main[rivals.numpy()])
            yield Example("distinctness", terms, distinct, np.sqrt(sizes / len(sizes)))

    # Does a row belong with most of its category? The log-odds are linear, so a weight of 1 gives each term.
    terms = {}
    for name in TUNING.confidence:
        alone = TUNING._replace(confidence=dict.fromkeys(TUNING.confidence, 0.0) | {name: 1.0})
        found = list(predictions(head, memory_bank(graph, stage, len(head.prototypes), alone), task.features, nearest))
        terms[name] = torch.cat([part.odds for part in found])[task.labels < 0]
    yield Example(
        "confidence", terms, belongs(task, chosen := torch.cat([p.logits.argmax(dim=1) for p in found]).numpy())
    )

    if task.pool and task.pool.tree and 1 < task.known < confusion(task.truth, chosen).shape[1]:
        sums = sums_by(memory.categories, F.normalize(metric.centred), len(head.prototypes))
        yield from _placements(task, memory.categories.numpy(), F.normalize(sums))


def fitted(model: str, by_task: list[list[Example]]) -> dict[str, float]:
    """Every task counts alike."""
    names, weights, all_ = list(getattr(TUNING, model)), [], [example for own in by_task for example in own]
    for own in by_task:
        shares = np.concatenate([np.broadcast_to(example.weights, example.outcomes.shape) for example in own])
        weights.append(shares / max(1e-9, shares.sum()))
    terms = np.concatenate([np.stack([example.terms[name] for name in names], axis=1) for example in all_])
    regression = LogisticRegression(C=1e4 / len(by_task), fit_intercept=False, solver="newton-cholesky")
    regression.fit(terms.astype(float), np.concatenate([example.outcomes for example in all_]), np.concatenate(weights))
    regression.coef_[0, names.index("constant")] -= CAUTION * (model == "confidence")
    return dict(zip(names, regression.coef_[0].round(2).tolist(), strict=True))


def main(folder: str, out: str) -> None:
    found = defaultdict(list)
    for task in tuning_tasks(open_pools(folder, tuning=True), open_pool(f"{folder}/cifar", 126, "train")):
        own = list(examples(task))
        for model in {example.model for example in own}:
            found[model].append((field_of(task), [example for example in own if example.model == model]))
    weights = {
        unseen: {model: fitted(model, [own for field, own in found[model] if field != unseen]) for model in MODELS}
        for unseen in ("all", *FIELDS)
    }
    Path(out).write_text(json.dumps(weights))
    print(json.dumps(weights["all"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
