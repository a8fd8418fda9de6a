"""Where new categories belong: in a given tree, or in groups and subgroups that are learned."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from ...data.taxonomy import Taxonomy
from ...kernels.kmeans import Rows, refine
from .counting import weighted
from .graph import sums_by
from .mixture import halves
from .tuning import TUNING, Tuning

SUBGROUP = 10  # The fewest rows in one.
_MOST_HELD = 200  # known classes that are placed as if they were new


class Hierarchy(NamedTuple):
    centroids: Tensor  # of the categories, then the groups, then two subgroups of each category; 0 if unused
    ancestry: Tensor  # (categories, nodes): the chance that a category lies under each node of the given tree


def group_count(classes: int) -> int:
    return min(classes, max(2, round(classes / 4)))


def level_centroids(rows: Tensor, assignments: Tensor, classes: int) -> Tensor:
    """Return the centroids of the categories, of Ward's groups of them, and of each one's two halves."""
    target, groups = F.normalize(sums_by(assignments, rows, classes)), group_count(classes)
    joined = fcluster(linkage(target.numpy(), "ward"), groups, "maxclust") - 1 if classes > 1 else np.zeros(1)
    coarse, fine = sums_by(torch.from_numpy(joined).long(), target, groups), torch.zeros(classes, 2, rows.shape[1])
    second = halves(rows, assignments, classes).long()
    for category in (assignments.bincount() >= 2 * SUBGROUP).nonzero()[:, 0].tolist():
        own = Rows.of(members := rows[assignments == category])
        sides = own.nearest(F.normalize(refine(own, F.normalize(sums_by(second[assignments == category], members, 2)))))
        if sides.bincount(minlength=2).min() >= SUBGROUP:
            fine[category] = sums_by(sides, members, 2)
    return F.normalize(torch.cat([target, coarse, fine.flatten(0, 1)]))


def lineages(tree: Taxonomy, names: tuple[str, ...] | list[str]) -> Tensor:
    """Return (names, nodes): whether each name lies under a node, or is it."""
    paths = torch.from_numpy(tree.paths[[tree.index[name] for name in names]])
    return torch.zeros(len(names), len(tree.names), dtype=torch.bool).scatter_(1, paths, True)


def breadths(tree: Taxonomy, known: tuple[str, ...]) -> Tensor:
    """Return each node's log-odds of a class by chance: its share of the nodes that hold classes, or could."""
    leaves = [tree.index[name] for name in known]
    homes = {*(tree.parents[leaf] for leaf in leaves), *set(range(len(tree.names))).difference(tree.parents, leaves)}
    under = np.bincount([node for home in homes for node in set(tree.paths[home])], minlength=len(tree.names))
    return torch.from_numpy((under + 0.5) / (len(homes) + 1)).logit().float()


def placement_terms(cosines: Tensor, members: Tensor, breadth: Tensor) -> dict[str, Tensor]:
    """Return the terms of the log-odds that a category with these `cosines` to the classes lies under each node."""
    return {
        "constant": torch.ones_like(breadth),
        "nearest": torch.where(members, cosines[:, None], -1).amax(dim=0),
        "nearest_outside": (cosines[:, None] * ~members).amax(dim=0),
        "breadth": breadth,
    }


def likeness(centroids: Tensor, known: int) -> Tensor:
    """Return (categories, known classes) cosines about the mean category, so that no large class sets the middle."""
    centred = F.normalize(centroids - centroids.mean(dim=0))
    return centred @ centred[:known].T


def fit_logistic(terms: Tensor, outcomes: Tensor, usual: Tensor, inertia: float) -> Tensor:
    """Return the weights of a logistic regression, with a normal prior about `usual` whose precision is `inertia`."""
    terms, weights = terms.double(), usual.double()
    for _ in range(30):  # This is Newton's method, in steps short enough not to overshoot.
        chances = (terms @ weights).sigmoid()
        slope = terms.T @ (chances - outcomes.double()) + inertia * (weights - usual)
        curvature = terms.T * (chances * (1 - chances)) @ terms + inertia * torch.eye(len(usual))
        step = torch.linalg.solve(curvature, slope)
        weights = weights - step / step.norm().clamp_min(1)
    return weights.float()


def _adapted(cosines: Tensor, members: Tensor, breadth: Tensor, tuning: Tuning) -> dict[str, float]:
    """Return the weights for this tree, from placing each known class as if it were new."""
    tables, truths = [torch.zeros(0, len(tuning.placement))], [members[0, :0]]
    for held in range(0, len(members) * (len(members) > 1), len(members) // _MOST_HELD + 1):
        others = torch.arange(len(members)) != held
        terms, tried = placement_terms(cosines[held, others], members[others], breadth), members[others].any(dim=0)
        tables.append(torch.stack([terms[name][tried] for name in tuning.placement], dim=1))
        truths.append(members[held, tried])
    usual = torch.tensor([*tuning.placement.values()])
    weights = fit_logistic(torch.cat(tables), torch.cat(truths), usual, tuning.inertia)
    return dict(zip(tuning.placement, weights.tolist(), strict=True))


def consistent(tree: Taxonomy, chances: Tensor) -> Tensor:
    """Scale the (categories, nodes) `chances`, so that the root has 1 and no node has less than its children."""
    chances, parents, depths = chances.clone(), torch.tensor(tree.parents), torch.tensor(tree.depths)
    chances[:, 0] = 1
    for depth in range(1, tree.depths[-1] + 1):
        level = (depths == depth).nonzero()[:, 0]
        totals = torch.zeros_like(chances).index_add_(1, parents[level], chances[:, level])
        chances[:, level] *= (chances / totals.clamp_min(1e-9)).clamp_max(1)[:, parents[level]]
    return chances


def ancestry_of(tree: Taxonomy, known: tuple[str, ...], centroids: Tensor, tuning: Tuning = TUNING) -> Tensor:
    """Return (categories, nodes): the chance that each lies under a node, by its likeness to the classes there."""
    members, new = lineages(tree, known), torch.zeros(len(centroids) - len(known), len(tree.names))
    if known:
        nodes = members.any(dim=0).index_fill(0, torch.tensor([0, *(tree.index[name] for name in known)]), False)
        cosines, shape = likeness(centroids, len(known)), (members[:, nodes], breadths(tree, known)[nodes])
        weights = _adapted(cosines, *shape, tuning)
        for chances, own in zip(new, cosines[len(known) :], strict=True):
            chances[nodes] = weighted(placement_terms(own, *shape), weights).sigmoid()
    return torch.cat([members.float(), consistent(tree, new)])


def deepest_likely(tree: Taxonomy, ancestry: Tensor, tuning: Tuning = TUNING) -> list[str]:
    """Return the node that each row of `ancestry` hangs under: as deep as keeps enough of the places right."""
    for least in torch.linspace(0.15, tuning.placed, 13):
        nodes = ((ancestry >= least) * (torch.tensor(tree.depths) + ancestry / 2)).argmax(dim=1)
        if not ancestry.gather(1, nodes[:, None]).mean() < tuning.placed:
            break
    return [tree.names[node] for node in nodes.tolist()]
