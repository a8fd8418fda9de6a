"""Fit the weights that score a number of categories, on tuning tasks: other seeds than are ever reported.

python -m benchmarks.counting CALTECH_SHARDS CIFAR100_SHARDS
"""

import sys
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist
from torch import Tensor

from taxoscope.methods.survey.counting import WEIGHTS, evidence, search_start
from taxoscope.methods.survey.head import metric_width
from taxoscope.methods.survey.metric import Metric
from taxoscope.methods.survey.mixture import Mixtures

from .measuring import report
from .tasks import open_pool, suite

SHAPES = ["even", "tail", "none", "even", "tail", "few", "even", "tail", "many", "small", "tiny"]
SEEDS = range(1000, 1330)


class Case(NamedTuple):
    terms: Tensor
    counts: Tensor
    wanted: Tensor  # the probabilities to fit


def blobs(seed: int) -> tuple[Tensor, Tensor, int]:
    """Classes that are tighter than these photos' and vary in fewer ways, as a fixed camera's or drawings would."""
    random = np.random.default_rng(seed)
    classes, width = int(random.integers(3, 16)), int(random.choice([3, 4, 8, 16, 64]))
    known = min(classes, max(1, round(classes * random.uniform(0.3, 1.15))))
    centres = random.normal(size=(classes, width))
    noise = min(pdist(centres)) * random.uniform(0.02, 0.15)
    sizes = random.integers(15, 40) * random.choice([1, 3.0, 8.0]) ** random.uniform(size=classes)
    truth = np.repeat(np.arange(classes), sizes.astype(int))
    shown = (truth < known) & (np.arange(len(truth)) - truth.searchsorted(truth) < random.integers(3, 12))
    points = np.pad(
        centres[truth] + noise * random.normal(size=(len(truth), width)), ((0, 0), (0, 1)), constant_values=4
    )
    return F.normalize(torch.from_numpy(points).float()), torch.from_numpy(np.where(shown, truth, -1)), classes


def case(features: Tensor, labels: Tensor, classes: int) -> Case:
    known = int(labels.max()) + 1
    metric = Metric(features, metric_width(features.shape[1], known))
    rows = F.normalize(metric.centred @ metric.projection(labels))
    start = search_start(known, int((labels < 0).sum()), classes)
    path = list(Mixtures(rows, labels, known).path(start, start, 0))
    counts = torch.tensor([len(mixture.sums) for mixture in path])
    errors = (counts / classes).log() / (0.05 if known < classes else 0.005)
    return Case(evidence(rows, labels, path, known), counts, (-0.5 * errors**2).softmax(dim=0))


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
    cifar = open_pool(sys.argv[2], 126, "train", most=15_000)
    tasks = suite({"caltech": open_pool(sys.argv[1], 224), "cifar": cifar, "related": cifar}, SHAPES, SEEDS)
    cases = [case(task.features, torch.from_numpy(task.labels), len(task.classes)) for task in tasks]
    cases += [case(*blobs(seed)) for seed in SEEDS[:100]]
    report(dict(zip(WEIGHTS, fit(cases).tolist(), strict=True)))
