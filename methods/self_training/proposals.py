"""Where the novel categories may be. Rows are of unit length. Each rank has all, and searches for its share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.collectives import ALONE, Ranks
from ...kernels.kmeans import Rows, kmeans
from ...kernels.neighbours import nearest, search
from ..clustering.graph import sums_by

SHRINKAGE = 0.3  # of the mean variance, however many labels there are
NEIGHBOURS, CLOSEST = 20, 5
FEWEST = 6  # images that each novel category is assumed to have
REMOTENESS = 0.3  # the weight of an image's distance from every known class
BROAD = 30  # images of a novel category, at which a lack of labels around an image says as much as its closest do


def whitening(centred: Tensor, labels: Tensor) -> Tensor:
    """The matrix that evens out how the labelled images of one class differ. Fewer labels change less."""
    rows, given = centred[labels >= 0].double(), labels[labels >= 0]
    sizes = given.bincount()
    offsets = rows - sums_by(given, rows, len(sizes))[given] / sizes[given, None]
    variances, axes = torch.linalg.eigh(offsets.T @ offsets)
    shrinkage = SHRINKAGE + rows.shape[1] / max(1, len(rows) - int(sizes.count_nonzero()))
    whiten: Tensor = axes * (variances / variances.mean().clamp_min(1e-12) + shrinkage).rsqrt()
    return whiten.float()


def mean_cosine(rows: Tensor, others: Tensor, neighbours: Tensor) -> Tensor:
    """Of each row with its `neighbours` among `others`."""
    return (rows * F.embedding_bag(neighbours, others, mode="mean")).sum(dim=1)


def label_rate(given: Tensor, around: Tensor) -> float:
    """The share of the known classes' images that have a label (Elkan and Noto, 2008).

    It is counted among the images with most labels `around` them, which are surely of known classes.
    """
    return max(float(given[around >= around.median()].float().mean()), float(given.float().mean()))


def _standard(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp_min(1e-9)


def propose(
    rows: Tensor, labels: Tensor, neighbours: Tensor, means: Tensor, novel: int, seed: int, ranks: Ranks = ALONE
) -> tuple[Tensor, Tensor]:
    """The unit centres of `novel` categories beside the known `means`, and each category's unlabelled images.

    A known class has labels spread through it, and a novel one has none. So the novel images are those whose
    neighbours are unlabelled, and clustering them alone spends no centre on a known class.
    """
    given, free = labels >= 0, rows[labels < 0]
    around = given[neighbours].float().mean(dim=1)
    count = min(len(free), max(FEWEST * novel, round(len(rows) - int(given.sum()) / label_rate(given, around))))
    sizes = labels[given].bincount(minlength=len(means)) / given.sum() * (len(free) - count * bool(novel))
    if not novel or len(free) < 2:
        return torch.cat([means, free[:1].expand(novel, -1)]), F.pad(sizes, (0, novel))

    closest, labelled = nearest(free, CLOSEST, ranks), search(free, rows[given], min(CLOSEST, int(given.sum())), ranks)
    apart = mean_cosine(free, free, closest) - mean_cosine(free, rows[given], labelled)
    apart -= REMOTENESS * mean_cosine(free, means, search(free, means, 1, ranks))
    lacking = -(around + around[neighbours].mean(dim=1))[~given]
    novelty = _standard(apart + apart[closest[:, :3]].mean(dim=1)) + min(2, count / novel / BROAD) * _standard(lacking)
    candidates = free[ranks.max(novelty).topk(count).indices.sort().values[ranks.share(count)]]
    centres = kmeans(candidates, novel, seed, ranks, merging=True)
    novel_sizes = ranks.sum(Rows.of(candidates, ranks).nearest(centres).bincount(minlength=novel))
    return torch.cat([means, centres]), torch.cat([sizes, novel_sizes])
