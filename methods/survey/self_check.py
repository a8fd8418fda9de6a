"""Whether the given labels come back when they are hidden, which shows if the features suit these images at all."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .metric import Metric, sums_by
from .mixture import Mixture, Mixtures

FOLDS = 3
FEWEST = 10  # labels that can be hidden


def hidden_label_accuracy(metric: Metric, labels: Tensor, known: int, choices: Tensor) -> float | None:
    """Return the percentage of labels that come back, when a third of each class's are hidden at a time.

    `labels` and `choices` are (rows,), with one row for each burst. Each fold learns the metric again, starts the
    known classes from its visible labels alone and the new categories from `choices`, and fits the mixture.
    A class's only label is never hidden.
    """
    labelled = (labels >= 0).nonzero()[:, 0]
    testable = labelled[labels[labelled].bincount()[labels[labelled]] > 1]
    if len(testable) < FEWEST:
        return None
    testable, count, right = testable[labels[testable].argsort(stable=True)], int(choices.max()) + 1, 0
    for fold in range(FOLDS):
        visible = labels.index_fill(0, hidden := testable[fold::FOLDS], -1)
        rows = F.normalize(metric.centred @ metric.projection(visible))
        starters = (visible >= 0) | (choices >= known)
        sums, sizes = sums_by(choices[starters], rows[starters], count), choices.bincount() + 0.5
        mixture = Mixtures(rows, visible, known).settle(Mixture(sums, sizes, torch.empty(0), 1.0))
        right += int((mixture.choices[hidden] == labels[hidden]).sum())
    return 100 * right / len(testable)
