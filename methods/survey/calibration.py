"""Confidence that means something, from labelled images that are treated as unlabelled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .metric import Metric, sums_by

FOLDS = 4
WRONG_LABELS = 0.02  # expected, so that one does not make every answer unsure


def fit_sharpness(cosines: Tensor, bias: Tensor, truth: Tensor, usual: float) -> float:
    """The inverse temperature under which `truth` is likeliest. With few rows it stays near `usual`."""
    factors = torch.linspace(-1.5, 1.5, 41)
    losses = 4 * factors**2
    for place, factor in enumerate(factors.exp() * usual):
        right = (factor * cosines + bias).softmax(dim=1).gather(1, truth[:, None])
        losses[place] -= ((1 - WRONG_LABELS) * right + WRONG_LABELS / cosines.shape[1]).log().sum()
    return usual * float(factors[losses.argmin()].exp())


def fit_logistic(terms: Tensor, outcomes: Tensor, usual: Tensor, inertia: float) -> Tensor:
    """The weights of a logistic regression, with a normal prior about `usual` whose precision is `inertia`."""
    terms, weights = terms.double(), usual.double()
    for _ in range(30):  # Newton's method, in steps short enough not to overshoot
        chances = (terms @ weights).sigmoid()
        slope = terms.T @ (chances - outcomes.double()) + inertia * (weights - usual)
        curvature = terms.T * (chances * (1 - chances)) @ terms + inertia * torch.eye(len(usual))
        step = torch.linalg.solve(curvature, slope)
        weights = weights - step / step.norm().clamp_min(1)
    return weights.float()


def held_out_cosines(metric: Metric, labels: Tensor, choices: Tensor, classes: int) -> Tensor:
    """Of each labelled image with each category, when neither the metric nor the centres have seen its label."""
    labelled = (labels >= 0).nonzero()[:, 0]
    folds = labels[labelled].argsort(stable=True).argsort() % FOLDS
    cosines = torch.zeros(len(labelled), classes)
    for fold in folds.unique().tolist():
        hidden = labelled[folds == fold]
        rows = F.normalize(metric.centred @ metric.projection(labels.index_fill(0, hidden, -1)))
        sums = sums_by(choices, rows, classes).index_add_(0, choices[hidden], rows[hidden], alpha=-1)
        cosines[folds == fold] = rows[hidden] @ F.normalize(sums, eps=1e-3).T
    return cosines
