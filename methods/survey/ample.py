"""Large classes of about one size, with many labels spread evenly through them: the new ones are where labels end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.kmeans import kmeans
from ...kernels.neighbours import nearest, search
from .metric import sums_by
from .mixture import Mixture, temperature

FEWEST_LABELS, FEWEST_IMAGES = 20, 150  # of the average known class
UNEVEN = 0.45  # the deviation of the logarithms of the known classes' label rates, above which a lack says nothing
OVERLAP = 0.15  # the share of neighbours in other categories, from which the mixture needs help
MOST_MORE = 1.2  # times the mixture's count. The label rate is overestimated where labelled rows draw together.
NEIGHBOURS = 30
SURELY_KNOWN = 0.8  # the quantile of labels around an image, above which the label rate is counted
EVIDENCE = 3.0  # the log-odds that a lack of labels gives to the new categories, and their presence to the known ones


def is_ample(rows: Tensor, labels: Tensor, known: int, mixture: Mixture) -> bool:
    """And whether they are needed. Categories that lie well apart are found better by the mixture."""
    counts, sizes = labels[labels >= 0].bincount().float(), mixture.choices.bincount()[:known].float()
    plenty = counts.mean() >= FEWEST_LABELS and sizes.mean() >= FEWEST_IMAGES
    if not (plenty and mixture.power < 0.5 and known > 4 and (counts / sizes).log().std() < UNEVEN):
        return False
    some = slice(None, None, len(rows) // 1000 + 1)
    around = mixture.choices[search(rows[some], rows, NEIGHBOURS)]
    return bool((around != mixture.choices[some, None]).float().mean() > OVERLAP)


def by_lack_of_labels(rows: Tensor, labels: Tensor, known: int, least: int, told: int | None, seed: int) -> Tensor:
    """Each row's category. Unless told, the new ones are as large as the known, but there are `least` in all."""
    given, neighbours = labels >= 0, nearest(rows, NEIGHBOURS)
    around = given[neighbours].float().mean(dim=1)
    of_known = float(given.sum() / given[around >= around.quantile(SURELY_KNOWN)].float().mean().clamp_min(1e-6))
    count = told or max(least, round(min(MOST_MORE * least, known * len(rows) / of_known)))
    lacking = around[neighbours].mean(dim=1).masked_fill(given, 2).argsort(stable=True)
    lacking = lacking[: min(int((~given).sum()), len(rows) * (count - known) // count)]
    means = F.normalize(sums_by(labels[given], rows[given], known))
    centres = torch.cat([means, kmeans(rows[lacking], count - known, seed, merging=True)])
    warmth = temperature(rows, labels)
    agrees = torch.zeros_like(given).index_fill(0, lacking, True)[:, None] == (torch.arange(count) >= known)
    for _ in range(5):
        shares = (rows @ centres.T / warmth + EVIDENCE * agrees).softmax(dim=1)
        centres = F.normalize(shares.index_put((given,), F.one_hot(labels[given], count).float()).T @ rows)
    return torch.where(given, labels, shares.argmax(dim=1))
