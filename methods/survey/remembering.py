"""Making a survey's memory: its images, and what is known of each and of its category."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import bursts
from .grouping import Grouping
from .memory import Memory, strangeness
from .metric import sums_by, widest_axis
from .mixture import NEIGHBOUR_TEMPERATURE, temperature

UNFAMILIAR = 0.04  # the share of the surveyed images that are stranger than the limit
LEAST_LIMIT = 1.5  # times the median strangeness, so that where all images are alike none is unfamiliar
HALF_ROUNDING = 1e-3  # the cosine distance that float16 may put between an image and its row in the memory


def _away_from_labels(features: Tensor, labels: Tensor, choices: Tensor, known: int) -> Tensor:
    """Where a class has swallowed another, its labels lie at one end of it. How far is each image from there?"""
    away = torch.zeros(len(features))
    for label in range(known):
        members = choices == label
        if min((given := labels[members] >= 0).sum(), (~given).sum()) > 1:
            offsets = features[members] - features[members].mean(dim=0)
            places = offsets @ widest_axis(offsets)
            places = (places - places[given].mean()) / places.std().clamp_min(1e-9)
            away[members] = (places * places[~given].mean()).clamp(-2, 3)
    return away


def _support(found: Grouping, labels: Tensor, known: int) -> Tensor:
    choices, pieces = found.choices, found.pieces
    shared = torch.zeros(len(found.prototypes), int(pieces.max()) + 1)
    shared.index_put_((choices, pieces), torch.ones(()), accumulate=True)
    away = _away_from_labels(F.normalize(found.metric.centred), labels, choices, known)
    return torch.stack([shared[choices, pieces] / shared.amax(dim=1)[choices], away], dim=1)


def _traits(found: Grouping, known: int, neighbours: Tensor) -> Tensor:
    rows, choices, classes = found.rows, found.choices, len(found.prototypes)
    sizes = choices.bincount(minlength=classes).clamp_min(1).float()
    # A small category's centre is near its own images, since it is made of them.
    apart = 1 - (rows * F.normalize(sums_by(choices, rows, classes)[choices] - rows)).sum(dim=1)
    counted = torch.arange(neighbours.shape[1]) < (sizes[choices, None] - 1).clamp_min(1)
    agreeing = ((choices[neighbours] == choices[:, None]) & counted).sum(dim=1) / counted.sum(dim=1)
    spread, cohesion = (sums_by(choices, torch.stack([apart, agreeing], dim=1), classes) / sizes[:, None]).T
    oversize = ((sizes / sizes.median()).log() / (sizes.log().std(correction=0) + 0.1)).clamp(0, 2.5)
    return torch.stack([(torch.arange(classes) >= known).float(), sizes, spread.clamp_min(1e-4), cohesion, oversize], 1)


def remember(found: Grouping, labels: Tensor, known: int) -> Memory:
    rows = found.rows
    neighbours = found.neighbours if len(rows) > 1 else torch.zeros(1, 1, dtype=torch.long)
    traits = _traits(found, known, neighbours)
    cosines = torch.stack([(rows * rows[column]).sum(dim=1) for column in neighbours.T], dim=1)
    usual = strangeness(cosines, traits[found.choices[neighbours[:, 0]], 2])
    return Memory(
        rows.half(),
        found.choices,
        (labels >= 0) | found.steadied,
        _support(found, labels, known).half(),
        torch.tensor(1 / NEIGHBOUR_TEMPERATURE / temperature(rows, labels)),
        torch.tensor(max(HALF_ROUNDING, bursts.burst_radius(rows, labels, neighbours[:, : bursts.NEIGHBOURS]))),
        usual.quantile(1 - UNFAMILIAR, interpolation="higher").clamp_min(LEAST_LIMIT * usual.median()),
        traits,
    )
