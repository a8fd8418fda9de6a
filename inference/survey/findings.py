"""What a survey hands to training, and stores as `survey.npz`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F

from ...data.manifest import Ids
from ...data.split import Pools
from ...errors import TaxoscopeError
from ...kernels.neighbours import nearest
from ...methods.discover.network import group_count
from ...methods.method import Guide
from ...storage import replacing
from ..naming import inherited_names, novel_names
from .calibration import fit_sharpness, held_out_cosines, usual_reach
from .counting import Count
from .mixture import TEMPERATURE, looseness
from .placement import level_centroids, place

NEIGHBOURS = 10  # an image's target is the geometric mean of its own probabilities and theirs
DOUBT = 0.8  # another category must be this likely, for a label to be doubted
FEWEST_TO_DOUBT = 3  # other images of the labelled class
_HEAD = "head."


class Findings(NamedTuple):
    ids: Ids
    digests: np.ndarray
    targets: np.ndarray  # (images, categories) probabilities
    names: np.ndarray  # of the new categories, largest first
    parents: np.ndarray  # their parents' names, in a given tree
    doubts: np.ndarray  # rows of a labelled image's id, the likelier category, and its probability
    head: dict[str, np.ndarray]  # the network's starting state

    def guide(self) -> Guide:
        return Guide(self.ids, torch.from_numpy(self.targets), {k: torch.from_numpy(v) for k, v in self.head.items()})

    def new_categories(self) -> Ids:
        """By image: its place among the new categories, or less than 0."""
        places: Ids = self.targets.argmax(axis=1) - (self.targets.shape[1] - len(self.names))
        return places

    def save(self, path: Path) -> None:
        arrays = self._asdict()
        arrays |= {_HEAD + name: array for name, array in arrays.pop("head").items()}
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        try:
            with np.load(path, allow_pickle=False) as stored:
                head = {name.removeprefix(_HEAD): stored[name] for name in stored if name.startswith(_HEAD)}
                return cls(**{name: stored[name] for name in cls._fields[:-1]}, head=head)
        except (BadZipFile, ValueError, EOFError, KeyError):
            raise TaxoscopeError(f"{path} is damaged. Restore it, or remove it and run the command again.") from None


def _names(
    now: Ids, digests: np.ndarray, how_many: int, taken: Collection[str], earlier: Sequence[Findings]
) -> list[str]:
    kept: dict[int, str] = {}
    if earlier:
        last = earlier[-1]
        _, here, there = np.intersect1d(digests, last.digests, return_indices=True)
        kept = inherited_names(now[here], last.new_categories()[there], last.names.tolist(), how_many)
        kept = {place: name for place, name in kept.items() if name not in taken}
    fresh = iter(novel_names(how_many, taken, (name for past in earlier for name in past.names)))
    return [kept.get(place) or next(fresh) for place in range(how_many)]


def survey(
    count: Count, ids: Ids, digests: np.ndarray, pools: Pools, taken: Collection[str], earlier: Sequence[Findings]
) -> Findings:
    """`taken` are names that no new category may have. `earlier` rounds' categories keep theirs."""
    metric, labels, known = count.metric, torch.from_numpy(pools.labels[ids]), len(pools.known)
    classes, labelled = len(count.mixture.sizes), labels >= 0
    order = torch.cat([torch.arange(known), known + count.mixture.sizes[known:].argsort(descending=True, stable=True)])
    prototypes, choices = F.normalize(count.mixture.sums[order]), order.argsort()[count.mixture.choices]
    sizes = count.mixture.sizes[order] + labels[labelled].bincount(minlength=classes)
    log_prior = (count.mixture.power * sizes.log()).log_softmax(dim=0)

    cosines, usual = held_out_cosines(metric, labels, choices, classes), 1 / TEMPERATURE / looseness(count.rows, labels)
    sharpness = fit_sharpness(cosines, log_prior, labels[labelled], usual=usual)
    certainty, likeliest = (sharpness * cosines + log_prior).softmax(dim=1).max(dim=1)
    doubted = (likeliest != labels[labelled]) & (certainty > DOUBT) & (sizes[labels[labelled]] > FEWEST_TO_DOUBT + 1)
    doubts = np.stack([ids[labelled.numpy()], likeliest.numpy(), certainty.double().numpy()], axis=1)[doubted.numpy()]

    given = F.one_hot(labels[labelled], classes).float()
    targets = (sharpness * count.rows @ prototypes.T + log_prior).softmax(dim=1).index_put_((labelled,), given)
    neighbours = nearest(count.rows, min(NEIGHBOURS, max(1, len(ids) // (4 * classes)))).T
    around = sum((targets[column] for column in neighbours), torch.zeros(())) / len(neighbours)
    targets = F.normalize((targets * (around + 1 / classes)).sqrt(), p=1).index_put_((labelled,), given)
    choices = targets.argmax(dim=1)

    centroids = level_centroids(F.normalize(metric.centred), choices, classes, group_count(classes))
    parents, ancestry = (
        place(pools.tree, pools.known, centroids[:classes]) if pools.tree else ([], torch.zeros(classes, 0))
    )
    head = {
        "centre": metric.centre,
        "projection": count.projection,
        "prototypes": prototypes,
        "sharpness": torch.tensor(sharpness),
        "reach": usual_reach(count.rows @ prototypes.T, cosines),
        "log_prior": log_prior,
        "centroids": centroids,
        "ancestry": ancestry,
    }
    return Findings(
        ids,
        digests,
        targets.half().numpy(),
        np.array(_names(choices.numpy() - known, digests, classes - known, taken, earlier), str),
        np.array([pools.tree.names[node] for node in parents] if pools.tree else [], str),
        doubts,
        {name: tensor.numpy() for name, tensor in head.items()},
    )
