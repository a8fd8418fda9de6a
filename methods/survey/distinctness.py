"""The odds that a group of images is a class of its own. Its distances count against those of the labelled classes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from ...kernels.neighbours import nearest
from .metric import sums_by
from .mixture import NEIGHBOUR_TEMPERATURE

# Of the terms in `Pruning.terms`, so that a score is log-odds. `python -m benchmarks.weights` fits them.
WEIGHTS = {
    "constant": -4.64,
    "purity": 3.89,
    "likeness": -3.11,
    "separation": 2.21,
    "margin": 0.59,
    "spread": 0.66,
    "labels_within": -1.09,
    "labels_expected": 0.29,
    "smallness": -7.1,
    "size": 0.54,
    "size_by_rival": 0.45,
}
NEIGHBOURS = 10
PIECE = 9  # images in each of the pieces that a path starts from, on average
HOPELESS = -3  # groups with lower odds are dissolved several at a time


class Stage(NamedTuple):
    choices: Tensor  # each image's group. The known classes come first.
    odds: Tensor  # the logarithms, for each of the other groups


class Pruning:
    """From many small pieces, by dissolving the least distinct one into the others, again and again."""

    def __init__(self, rows: Tensor, labels: Tensor, known: int, temperature: float) -> None:
        self._rows, self._labels, self._known, self._temperature = rows, labels, known, temperature
        self._neighbours, self._own = nearest(rows, NEIGHBOURS), torch.arange(len(rows))

    def pieces(self) -> Tensor:
        """By Ward's method, once mutual neighbours have drawn together."""
        rows, free = self._rows, self._labels < 0
        if free.sum() < 2:
            return torch.where(free, self._known, self._labels)
        for _ in range(2):
            cosines, neighbours = (rows @ rows.T).fill_diagonal_(-1).topk(self._neighbours.shape[1])
            weights = (cosines / NEIGHBOUR_TEMPERATURE / self._temperature).softmax(dim=1)
            weights = torch.zeros(len(rows), len(rows)).scatter_(1, neighbours, weights)
            rows = F.normalize(rows + (weights * weights.T).sqrt() @ rows)
        distances = squareform((2 - 2 * rows[free] @ rows[free].T).relu().sqrt().numpy(), checks=False)
        count = max(len(rows[free]) // PIECE, min(len(rows[free]) // 2, 8))
        pieces = torch.from_numpy(fcluster(linkage(distances, "ward"), count, "maxclust")).long()
        return self._labels.masked_scatter(free, pieces - 1 + self._known)

    def _cosines(self, choices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The groups' sums, each image's products and cosines with them, and its cosine with its own group's others."""
        sums = sums_by(choices, self._rows, int(choices.max()) + 1)
        products, squares = self._rows @ sums.T, sums.square().sum(dim=1)
        own = products[self._own, choices]
        apart = (own - 1) / (squares[choices] - 2 * own + 1).clamp_min(1e-4).sqrt()
        return sums, products, products / squares.sqrt().clamp_min(1e-6), apart

    def _reassign(self, choices: Tensor, dissolved: list[int]) -> Tensor:
        """An image counts half in its own group's centre, so that a small group does not hold a stranger."""
        *_, cosines, apart = self._cosines(choices)
        cosines[self._own, choices] = (cosines[self._own, choices] + apart) / 2
        sizes = choices.bincount()
        gone = (sizes < 2) & (torch.arange(len(sizes)) >= self._known)
        gone[dissolved] = True
        scores = (cosines / self._temperature + sizes.log() / 2).masked_fill(gone, -1e9)
        renumbered: Tensor = torch.where(self._labels < 0, scores.argmax(dim=1), self._labels).unique(True, True)[1]
        return renumbered

    def terms(self, choices: Tensor) -> Tensor:
        """(new groups, terms), in the order of `WEIGHTS`. A group's rival is the one most like it."""
        sums, products, cosines, apart = self._cosines(choices)
        sizes, groups, labelled = choices.bincount().float(), torch.arange(len(sums)), self._labels >= 0

        def mean(values: Tensor) -> Tensor:
            return (sums_by(choices, values.view(len(choices), -1), len(sums)) / sizes[:, None]).squeeze(1)

        # Mean cosines between images. A small group's own leans towards that of the known classes.
        total, references = sums @ sums.T, slice(self._known or None)
        within = (total.diagonal() - sizes) / (sizes * (sizes - 1))
        usual = within[references].nanmedian().nan_to_num(0.5, 0.5, 0.5).clamp_max(0.9999)
        within = (((sizes - 1) * within.nan_to_num(0, 0, 0) + usual / 2) / (sizes - 0.5)).clamp(0.05, 0.99999)
        between = total / sizes / sizes[:, None]
        likeness, rivals = (between / (within * within[:, None]).sqrt()).fill_diagonal_(-1).max(dim=1)

        # The gap between a group's images and its rival's, along the line that joins the two, in standard deviations.
        means = products / sizes
        means[self._own, choices] = own = (products[self._own, choices] - 1) / (sizes[choices] - 1).clamp_min(1)
        leads = mean(own[:, None] - means)
        scatter = sizes[:, None] * (mean((own[:, None] - means) ** 2) - leads**2)
        variance = (scatter + scatter.T)[groups, rivals] / (sizes + sizes[rivals]) + (0.06 * (1 - usual)) ** 2
        gap = (leads + leads.T)[groups, rivals] / variance.clamp_min(1e-12).sqrt()

        counted = torch.arange(self._neighbours.shape[1]) < (sizes[choices, None] - 1).clamp_min(1)
        shared = ((choices[self._neighbours] == choices[:, None]) & counted).sum(dim=1) / counted.sum(dim=1)
        cosines[self._own, choices] = apart
        strayed_in = cosines[labelled].argmax(dim=1).bincount(minlength=len(sums))
        cosines[self._own, choices] = -1
        rivals_labels = self._labels[labelled].bincount(minlength=len(sums))[rivals]
        terms = {
            "constant": torch.ones(len(sums)),
            "purity": mean(shared),
            "likeness": likeness,
            "separation": gap.clamp(0, 15).log1p(),
            "margin": (mean(apart - cosines.amax(dim=1)) / (1 - usual)).clamp(-1, 3),
            "spread": ((1 - within) / (1 - usual)).log().clamp(-1.5, 1.5),
            "labels_within": strayed_in.log1p(),
            "labels_expected": (rivals_labels * (sizes / sizes[rivals]).log1p()).log1p(),  # if it were its rival's
            "smallness": 1 / sizes,
            "size": (sizes / sizes[references].median()).log(),
            "size_by_rival": (sizes / sizes[rivals]).log(),
        }
        return torch.stack([terms[name] for name in WEIGHTS], dim=1)[self._known :]

    def odds(self, choices: Tensor) -> Tensor:
        if choices.max() < max(1, self._known):
            return torch.full((int(choices.max()) + 1 - self._known,), torch.inf)
        return self.terms(choices) @ torch.tensor(list(WEIGHTS.values()))

    def _weakest(self, choices: Tensor, odds: Tensor) -> list[int]:
        """Never two that are nearest to each other: they may be the halves of one class."""
        centres = F.normalize(sums_by(choices, self._rows, int(choices.max()) + 1))
        closest, chosen = (centres @ centres.T).fill_diagonal_(-1).argmax(dim=1).tolist(), list[int]()
        for group in (odds.argsort(stable=True)[: max(1, int((odds < HOPELESS).sum()) // 5)] + self._known).tolist():
            if closest[group] not in chosen and all(closest[other] != group for other in chosen):
                chosen.append(group)
        return chosen

    def path(self) -> Iterator[Stage]:
        """It ends with the known classes alone, or with one group if there are none."""
        choices = self._reassign(self._reassign(self._reassign(self.pieces(), []), []), [])
        while True:
            yield Stage(choices, odds := self.odds(choices))
            if odds.isinf().all():
                return
            choices = self._reassign(self._reassign(choices, self._weakest(choices, odds)), [])


def first_above(path: Iterator[Stage] | list[Stage], least: float) -> Stage:
    return next(stage for stage in path if (stage.odds > least).all())
