"""Fit the weights that score a number of categories, on tuning tasks: other seeds than are ever reported.

python -m benchmarks.counting CALTECH_SHARDS CIFAR100_SHARDS
"""

import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from taxoscope.inference.survey.counting import WEIGHTS, evidence, search_start
from taxoscope.inference.survey.metric import Metric
from taxoscope.inference.survey.mixture import Mixtures
from taxoscope.methods.discover.network import metric_width

from .measuring import report
from .tasks import Task, open_pool, suite

SHAPES = ["even", "tail", "none", "even", "tail", "few", "even", "tail", "many", "small", "tiny"]
SEEDS = range(1000, 1330)


class Case(NamedTuple):
    terms: Tensor
    counts: Tensor
    wanted: Tensor  # the probabilities to fit


def case(task: Task) -> Case:
    features, labels = task.pool.features[task.rows], torch.from_numpy(task.labels)
    metric = Metric(features, metric_width(features.shape[1], task.known))
    rows = F.normalize(metric.centred @ metric.projection(labels))
    start = search_start(task.known, int((labels < 0).sum()), len(task.classes))
    path = list(Mixtures(rows, labels, task.known).path(start, start, 0))
    counts = torch.tensor([len(mixture.sums) for mixture in path])
    errors = (counts / len(task.classes)).log() / (0.05 if task.known < len(task.classes) else 0.005)
    return Case(evidence(rows, labels, path, task.known), counts, (-0.5 * errors**2).softmax(dim=0))


def fit(cases: list[Case]) -> Tensor:
    weights = torch.zeros(cases[0].terms.shape[1], dtype=torch.float64, requires_grad=True)
    solver = torch.optim.LBFGS([weights], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        total = sum(-(wanted * (terms @ weights).log_softmax(dim=0)).sum() for terms, _, wanted in cases)
        total = total + 0.1 * weights.square().sum()
        total.backward()
        return total

    solver.step(loss)
    return weights.detach()


if __name__ == "__main__":
    pools = open_pool(sys.argv[1], 224, "train"), open_pool(sys.argv[2], 126, "train", most=15_000)
    report(dict(zip(WEIGHTS, fit([case(task) for task in suite(*pools, SHAPES, SEEDS)]).tolist(), strict=True)))
