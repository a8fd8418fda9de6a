"""The surveyed images, kept so that any image can be compared with its nearest ones."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 10
NEAREST = 2  # an image's strangeness is its mean distance to this many
LENIENCY = 0.3  # that is divided by this power of the spread of the nearest one's category


class Memory(NamedTuple):
    rows: Tensor  # (images, metric width), in float16
    categories: Tensor
    held: Tensor  # whether an image keeps its category, whatever its features say: a label or an earlier round gave it
    support: Tensor  # (images, 2): how much of its category a finer grouping puts with it, and how far the labels are
    sharpness: Tensor  # turns cosines with neighbours into their weights
    twin: Tensor  # the cosine distance within which an image is a surveyed one, or of its burst
    limit: Tensor  # the strangeness beyond which an image is unfamiliar
    traits: Tensor  # (categories, 5): newness, size, spread, how often neighbours share it, and excess size


class Recall(NamedTuple):
    """What a memory says of some images. A surveyed image is not its own neighbour."""

    neighbours: Tensor
    weights: Tensor
    strangeness: Tensor
    votes: Tensor  # (images, categories): the weights of the neighbours in each
    held: Tensor  # the category that the image must keep, or -1


def strangeness(cosines: Tensor, spreads: Tensor) -> Tensor:
    """`cosines` are with each image's neighbours, the nearest first."""
    return (1 - cosines[:, :NEAREST].mean(dim=1)).clamp_min(1e-3) / spreads**LENIENCY


def recall(memory: Memory, rows: Tensor) -> Recall:
    found = (rows @ memory.rows.float().T).topk(min(NEIGHBOURS + 1, memory.rows.shape[0]))
    twin, held = 1 - found.values[:, :1] < memory.twin, memory.held[found.indices[:, 0]]
    held = torch.where(twin[:, 0] & held, memory.categories[found.indices[:, 0]], -1)
    cosines, neighbours = found
    if memory.rows.shape[0] > 1:
        cosines, neighbours = (torch.where(twin, part[:, 1:], part[:, :-1]) for part in found)
    weights = (memory.sharpness * cosines).softmax(dim=1)
    members = F.one_hot(memory.categories[neighbours], memory.traits.shape[0])
    strange = strangeness(cosines, memory.traits[:, 2][memory.categories[neighbours[:, 0]]])
    return Recall(neighbours, weights, strange, (weights[..., None] * members).sum(dim=1), held)
