"""The whole survey: from features to each image's category, the labels to doubt, and the categories' places."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.taxonomy import Taxonomy
from .bursts import representatives
from .calibration import fit_sharpness, held_out_cosines
from .confidence import Verdict, judge
from .grouping import group
from .head import Head, group_count
from .memory import Memory
from .mixture import log_prior_of, temperature
from .placement import level_centroids, place
from .remembering import remember
from .self_check import hidden_label_accuracy

DOUBT = 0.8  # another category must be this likely, for a label to be doubted
STRAY_PENALTY = 3  # off the least log-prior, so that a slip does not draw in its photo's neighbours
FEWEST_TO_DOUBT = 3  # other images of the labelled class
_CELLS = 2**25  # of one block of cosines with the memory


class Doubts(NamedTuple):
    rows: Tensor  # whose labels are doubted
    suggestions: Tensor  # their likelier categories
    certainties: Tensor  # the probabilities of those


class Survey(NamedTuple):
    """The known classes come first, and then the new categories from the largest down."""

    targets: Tensor  # (rows, categories) probabilities
    head: Head
    memory: Memory
    parents: Sequence[int]  # the node that each new category hangs under, in a given tree
    doubts: Doubts
    estimate: dict[str, Any]  # of the number of categories, even if that was told
    strays: Sequence[int]  # known classes whose labelled images are typical of no category
    counted: Tensor  # the rows that the memory holds: all but the further frames of a burst
    hidden_label_accuracy: float | None  # a percentage


def answer(head: Head, memory: Memory, batches: Iterable[Tensor]) -> Verdict:
    """For any features, as `discover`'s network does."""
    verdicts = []
    for chunk in (part for features in batches for part in features.split(_CELLS // len(memory.rows) + 1)):
        rows = F.normalize((chunk - head.centre) @ head.projection)
        cosines = rows @ head.prototypes.T
        verdicts.append(judge(memory, rows, head.sharpness * cosines + head.log_prior, cosines))
    return Verdict(*map(torch.cat, zip(*verdicts, strict=True)))


def survey(
    features: Tensor,
    labels: Tensor,
    known_names: tuple[str, ...],
    tree: Taxonomy | None,
    told: int | None,
    seed: int,
    before: Tensor | None = None,
) -> Survey:
    """What `discover` and `CategoryDiscovery` share. `features` lie on a sphere, and `told` is a given count.

    `before` is each image's category before the labels were corrected: a known class, a higher number, or -1.
    """
    known, everything, given = len(known_names), features, labels
    counted = representatives(features, labels).unique()
    if told and told > known + (labels[counted] < 0).sum():
        counted = torch.arange(len(features))
    features, labels = features[counted], labels[counted]
    found = group(features, labels, known, told, seed, None if before is None else before[counted])
    metric, choices, classes, labelled = found.metric, found.choices, len(found.prototypes), labels >= 0
    sizes = choices.bincount(minlength=classes)
    log_prior = log_prior_of(sizes + 0.5, known, found.power)
    log_prior[found.strays] = log_prior.min() - STRAY_PENALTY
    log_prior = log_prior.log_softmax(dim=0)

    cosines = held_out_cosines(metric, labels, choices, classes)
    sharpness = fit_sharpness(cosines, log_prior, labels[labelled], usual=1 / temperature(found.rows, labels))
    certainty, likeliest = (sharpness * cosines + log_prior).softmax(dim=1).max(dim=1)
    doubted = (likeliest != labels[labelled]) & (certainty > DOUBT) & (sizes[labels[labelled]] > FEWEST_TO_DOUBT + 1)
    doubts = Doubts(*(column[doubted] for column in (counted[labelled], likeliest, certainty)))

    centroids = level_centroids(F.normalize(metric.centred), choices, classes, group_count(classes))
    parents, ancestry = place(tree, known_names, centroids[:classes]) if tree else ([], torch.zeros(classes, 0))
    head = Head(
        metric.centre, found.projection, found.prototypes, torch.tensor(sharpness), log_prior, centroids, ancestry
    )
    memory = remember(found, labels, known)
    targets = answer(head, memory, [everything]).logits.softmax(dim=1)
    targets[given >= 0] = F.one_hot(given[given >= 0], classes).float()
    accuracy = hidden_label_accuracy(metric, labels, known, choices)
    return Survey(targets, head, memory, parents, doubts, found.estimate, found.strays, counted, accuracy)
