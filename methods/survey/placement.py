"""Where new categories belong: in a given tree, or in groups and subgroups that are learned."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from ...data.taxonomy import Taxonomy
from ...kernels.kmeans import Rows, refine
from .calibration import fit_logistic
from .metric import sums_by, widest_axis

# Of the terms in `terms`, so that their sum is log-odds. `python -m benchmarks.weights` fits them.
WEIGHTS = {
    "constant": -0.55,
    "nearest": 6.44,
    "mean": 2.59,
    "nearest_outside": -4.89,
    "mean_outside": 1.05,
    "is_nearest": 0.29,
    "share_known": 0.59,
    "share_of_tree": 0.55,
    "height": -0.17,
}
INERTIA = 3.0  # of those weights, against the user's known classes when each is placed as if it were new
SURE = 0.55  # a category hangs under the deepest node that is this likely
SUBGROUP = 10  # the fewest images in one
_MOST_HELD = 200  # known classes that are placed as if they were new


def branches(tree: Taxonomy, known: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """(known classes, nodes): whether each lies under a node, or is it. And (nodes, 2): their breadth and height."""
    paths, parents = torch.from_numpy(tree.paths), torch.tensor(tree.parents)
    leaves, depths = torch.tensor([tree.index[name] for name in known]), torch.tensor(tree.depths)

    def above(nodes: Tensor) -> Tensor:
        return torch.zeros(len(nodes), len(depths), dtype=torch.bool).scatter_(1, paths[nodes], True)

    empty = torch.from_numpy(np.setdiff1d(np.arange(len(depths)), [*tree.parents, *leaves.tolist()]))
    homes = torch.cat([parents[leaves], empty]).unique()  # the nodes that hold classes, or could
    under = above(homes).sum(dim=0)
    lowest = (above(leaves) * depths[leaves, None]).amax(dim=0)
    return above(leaves), torch.stack(
        [((under + 0.5) / (len(homes) + 1)).logit(), (lowest - depths).clamp_min(1).log()], 1
    )


def terms(cosines: Tensor, members: Tensor, shape: Tensor) -> Tensor:
    """(nodes, terms) in the order of `WEIGHTS`, for a category that has these `cosines` with the known classes."""

    def summary(chosen: Tensor) -> tuple[Tensor, Tensor]:
        best = torch.where(chosen, cosines[:, None], -1).amax(dim=0).masked_fill(~chosen.any(dim=0), 0)
        return best, cosines @ chosen.float() / chosen.sum(dim=0).clamp_min(1)

    (nearest, mean), (nearest_outside, mean_outside) = summary(members), summary(~members)
    values = {
        "constant": torch.ones_like(mean),
        "nearest": nearest,
        "mean": mean,
        "nearest_outside": nearest_outside,
        "mean_outside": mean_outside,
        "is_nearest": members[cosines.argmax()].float(),
        "share_known": ((members.sum(dim=0) + 0.5) / (len(members) + 1)).logit(),
        "share_of_tree": shape[:, 0],
        "height": shape[:, 1],
    }
    return torch.stack([values[name] for name in WEIGHTS], dim=1)


def likeness(centroids: Tensor, known: int) -> Tensor:
    """(categories, known classes): cosines about the mean category, so that a large class does not set the middle."""
    centred = F.normalize(centroids - centroids.mean(dim=0))
    return centred @ centred[:known].T


def _adapted_weights(cosines: Tensor, members: Tensor, shape: Tensor) -> Tensor:
    """`members` has only the nodes that a category may hang under."""
    tables, truths = [], []
    for held in range(0, len(members) * (len(members) > 1), len(members) // _MOST_HELD + 1):
        others = torch.arange(len(members)) != held
        tried = members[others].any(dim=0)
        tables.append(terms(cosines[held, others], members[others], shape)[tried])
        truths.append(members[held, tried])
    usual = torch.tensor(list(WEIGHTS.values()))
    return fit_logistic(torch.cat(tables), torch.cat(truths), usual, INERTIA) if tables else usual


def place(tree: Taxonomy, known: tuple[str, ...], centroids: Tensor) -> tuple[list[int], Tensor]:
    """Each new category's parent node, and for every category the probability that it lies under each node."""
    under = torch.zeros(len(centroids), len(tree.names))
    under[:, 0] = 1
    if not known:
        return [0] * len(centroids), under
    (members, shape), cosines = branches(tree, known), likeness(centroids, len(known))
    parents, depths = torch.tensor(tree.parents), torch.tensor(tree.depths)
    nodes = members.any(dim=0).index_fill(0, torch.tensor([0, *(tree.index[name] for name in known)]), False)
    weights = _adapted_weights(cosines, members[:, nodes], shape[nodes])
    for category in range(len(known), len(centroids)):
        under[category, nodes] = (terms(cosines[category], members[:, nodes], shape[nodes]) @ weights).sigmoid()
    for depth in range(1, int(depths.max()) + 1):  # the children of a node share no more than it has
        level = (depths == depth).nonzero()[:, 0]
        totals = torch.zeros_like(under).index_add_(1, parents[level], under[:, level])
        under[:, level] *= (under / totals.clamp_min(1e-9)).clamp_max(1)[:, parents[level]]
    under[: len(known)] = members.float()
    return ((under[len(known) :] >= SURE) * depths).argmax(dim=1).tolist(), under


def level_centroids(rows: Tensor, choices: Tensor, classes: int, groups: int) -> Tensor:
    """Of the categories, of Ward's groups of them, and of each one's two halves. Those unused are 0."""
    target = F.normalize(sums_by(choices, rows, classes))
    joined = fcluster(linkage(target.numpy(), "ward"), groups, "maxclust") - 1 if classes > 1 else np.zeros(1)
    coarse, fine = sums_by(torch.from_numpy(joined).long(), target, groups), torch.zeros(classes, 2, rows.shape[1])
    for category in (choices.bincount() >= 2 * SUBGROUP).nonzero()[:, 0].tolist():
        members = rows[choices == category]
        offsets = members - members.mean(dim=0)
        sides, own = F.normalize(sums_by((offsets @ widest_axis(offsets) > 0).long(), members, 2)), Rows.of(members)
        halves = own.nearest(F.normalize(refine(own, sides)))
        if halves.bincount(minlength=2).min() >= SUBGROUP:
            fine[category] = sums_by(halves, members, 2)
    return F.normalize(torch.cat([target, coarse, fine.flatten(0, 1)]))
