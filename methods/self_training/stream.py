"""Learning the categories from a stream of unlabelled images, in bounded memory."""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ...kernels.kmeans import kmeans
from ...kernels.neighbours import nearest, search
from ..method import Weights
from .proposals import mean_cosine

SHARPNESS = 45  # turns cosines into logits
MOST_PINNED = 100  # training images of a known class that count
MOST_ROWS = 8192  # of the stream that are kept: the newest
WELL_KNOWN = 20  # training images of the average novel category. With fewer, the stream must find them anew.
FIRST_LOOK, GROWTH = 3, 1.3  # it does so at that many rows a category, and whenever they have grown by that factor
INERTIA = 1.5  # of a mean, against the sum of its rows
EVENNESS = 0.9  # 1 makes all categories equally common in the stream, and 0 leaves them alone


class StreamMixture:
    """A mixture of the stream's rows, in which each category's training images stay where they were."""

    def __init__(self, prototypes: Tensor, means: Tensor, sizes: Tensor, known: int) -> None:
        self._means, self._known = means, known
        self._searches = known < len(means) and bool(sizes[known:].mean() < WELL_KNOWN)
        # Where the stream has more to teach than training had, the means count less, and the prototypes not at all.
        weights = (
            F.pad(sizes[:known].clamp_max(MOST_PINNED) / 6, (0, len(means) - known)) if self._searches else sizes / 2
        )
        self._pinned, self._learned = weights[:, None] * means, (prototypes - means) * (not self._searches)

    def logits(self, rows: Tensor, state: Weights) -> Tensor:
        return SHARPNESS * rows @ (state["means"] + self._learned).T + state["bias"]

    def _with_novel_found_anew(self, rows: Tensor, means: Tensor) -> Tensor:
        """Among the rows that are much nearer to each other than to a known class. Each replaces its closest."""
        known, novel = means.tensor_split([self._known])
        closest = nearest(rows, min(8, max(2, len(rows) // len(means) // 2)))
        apart = mean_cosine(rows, rows, closest) - mean_cosine(rows, known, search(rows, known, 1))
        candidates = (apart + apart[closest].mean(dim=1)).topk(len(rows) * len(novel) // len(means)).indices
        found = kmeans(rows[candidates], len(novel), seed=0, merging=True)
        return torch.cat([known, found[linear_sum_assignment(novel @ found.T, maximize=True)[1]]])

    def _refined(self, rows: Tensor, means: Tensor) -> Weights:
        """One round of expectation-maximisation, with a bias against the categories that take more than their share."""
        bias = torch.zeros(len(means))
        odds = self.logits(rows, {"means": means, "bias": bias}).softmax(dim=1).clamp_min(1e-20)
        for _ in range(5):
            totals = bias.exp() * (odds.T @ (odds @ bias.exp()).reciprocal())
            bias = EVENNESS * (bias + ((len(rows) / len(means) + 1) / (totals + 1)).log())
        shares = F.normalize(odds * bias.exp(), p=1, eps=1e-30)
        return {"means": F.normalize(self._pinned + shares.T @ rows + INERTIA * means), "bias": bias}

    def refit(self, batch: Tensor, before: Weights | None) -> Weights:
        """`before` is what the last call returned. `since` counts the rows since the novel categories were found."""
        state = before or {"rows": batch[:0], "means": self._means, "since": torch.tensor(0)}
        rows, since = torch.cat([state["rows"], batch])[-MOST_ROWS:], state["since"] + len(batch)
        means, rounds = state["means"], 1
        if self._searches and len(rows) >= FIRST_LOOK * len(means) and since >= len(rows) * (1 - 1 / GROWTH):
            means, since, rounds = self._with_novel_found_anew(rows, means), torch.tensor(0), 4
        for _ in range(rounds):
            means = (state := self._refined(rows, means))["means"]
        return state | {"rows": rows, "since": since}
