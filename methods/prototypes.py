"""Starting prototypes from the data, so that a short run on pretrained features begins where k-means ends."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.ids import Ids
from ..data.loading.pixels import upload
from ..data.randomness import SampleRng
from ..kernels.kmeans import Plan, kmeans
from .method import Context, Preparation, Scan

SAMPLE_PER_CLASS = 100  # unlabelled images for k-means, and the most labelled ones of a class
MOST_VALUES = 3 * 2**26  # in the unlabelled sample's features: 0.75 GB, over all ranks
Embed = Callable[[Tensor], Tensor]


def own_features(ids: Ids, embed: Embed, scan: Scan, context: Context, like: Tensor) -> Tensor:
    """Return the features of this rank's share of the sorted `ids`, with the width, type and device of `like`."""
    own = ids[context.ranks.share(len(ids))]
    found = like.new_empty(len(own), like.shape[-1])
    for chunk, views in scan(ids, ("centre",)):
        start = int(own.searchsorted(chunk[0]))
        found[start : start + len(chunk)] = embed(views[0])
    return found


def _sample(context: Context, width: int, labelled_only: bool) -> tuple[Ids, Ids]:
    """Return sorted labelled and unlabelled images, which are never more than a short run would see anyway."""
    pools, each = (
        context.pools,
        int(np.clip(context.steps * context.batch_size // context.classes, 2, SAMPLE_PER_CLASS)),
    )
    labelled, unlabelled = (
        ids[SampleRng.at(ids, context.seed, "prototypes").uniform("order").argsort()]
        for ids in (pools.labelled, pools.unlabelled)
    )
    labelled = labelled[pools.labels[labelled].argsort(kind="stable")]
    places = np.arange(len(labelled)) - pools.labels[labelled].searchsorted(pools.labels[labelled])
    most = min(each * context.classes, max(2 * context.classes, MOST_VALUES // width))
    return np.sort(labelled[places < each]), np.sort(unlabelled[: 0 if labelled_only else most])


def prototypes_cost(prototypes: Tensor, context: Context, labelled_only: bool = False) -> Preparation:
    width = prototypes.shape[1]
    labelled, unlabelled = map(len, _sample(context, width, labelled_only))
    held = 4 * width * unlabelled // context.ranks.count
    return Preparation(labelled + unlabelled, Plan(unlabelled, context.classes).cells, held)


@torch.no_grad()
def initialise_prototypes(
    prototypes: Tensor, embed: Embed, scan: Scan, context: Context, labelled_only: bool = False
) -> None:
    """Set the first `context.classes` rows by semi-supervised k-means. With `labelled_only`, the novel ones stay."""
    labelled, unlabelled = _sample(context, prototypes.shape[1], labelled_only)
    pinned = prototypes.new_zeros(len(context.pools.known), prototypes.shape[1])
    for chunk, views in scan(labelled, ("centre",)):
        pinned.index_add_(0, upload(context.pools.labels[chunk], pinned.device), embed(views[0]))
    centres = F.normalize(pinned := context.ranks.sum(pinned))
    if not labelled_only:
        free = own_features(unlabelled, embed, scan, context, prototypes)
        centres = kmeans(free, context.classes, context.seed, context.ranks, pinned)
    placed = centres.any(dim=1, keepdim=True)  # GCD's draw can leave a known class with no label
    prototypes[: len(centres)] = torch.where(placed, centres, prototypes[: len(centres)])
