"""Scoring a classifier. This is the only place that hidden labels reach."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ids import Ids
from ..data.loading.loader import Loader
from ..data.loading.pixels import upload
from ..data.randomness import SampleRng
from ..data.split import Split
from ..inference.hierarchy import Hierarchy
from ..kernels.collectives import Ranks
from ..methods.method import LEVELS, Classifier
from .scores import score
from .tree_scores import TreeScorer

IMAGES = "images_"  # prefix of the tallies of (true class, prototype) at each level


class Adaptation(NamedTuple):
    mode: Literal["per_batch", "cumulative"]
    batch_size: int


class Evaluation(NamedTuple):
    results: dict[str, Any]
    tallies: dict[str, np.ndarray]  # what the pictures are drawn from
    parents: list[str] | None  # of the novel categories, in a given tree


def _predictions(
    classifier: Classifier, loader: Loader, ids: Ids, adaptation: Adaptation | None
) -> Iterator[tuple[Ids, dict[str, Tensor]]]:
    if adaptation is None:
        for chunk, views in loader.scan(ids, ("centre",), "evaluation"):
            yield chunk, classifier(views[0])
        return
    shuffled, weights = ids[SampleRng.at(ids, loader.seed, "stream").uniform("order").argsort()], None
    # Ranks take whole batches, so that an image meets the same others on any number of them.
    size = adaptation.batch_size
    own = Ranks(loader.rank, loader.ranks).share(-(-len(ids) // size))
    shuffled, loader = shuffled[own.start * size : own.stop * size], replace(loader, rank=0, ranks=1)
    for chunk, views in loader.scan(shuffled, classifier.views_to_adapt(), "adaptation", size):
        scores, stepped = classifier.adapted(views, weights)
        weights = stepped if adaptation.mode == "cumulative" else None
        yield chunk, scores


@torch.no_grad()
def evaluate(
    classifier: Classifier,
    loader: Loader,
    split: Split,
    ranks: Ranks,
    step: int,
    adaptation: Adaptation | None = None,
    parents: list[str] | None = None,
) -> Evaluation:
    """The novel categories are placed by their images, unless their `parents` are already settled."""
    device, known = loader.device, len(split.pools.known)
    blank = classifier(loader.blank())
    widths = {level: scores.shape[1] for level, scores in blank.items() if level in LEVELS}
    hierarchy = split.pools.tree and Hierarchy(split.pools.tree, split.pools.known, device)
    # Each rank fills in its own images' answers, so their sum over ranks is everyone's.
    answers = {
        name: torch.zeros(len(split.scored), dtype=torch.int64, device=device) for name in (*widths, "node", "near")
    }
    totals = torch.zeros(widths["target"], len(split.pools.tree.names) if split.pools.tree else 0, device=device)
    for ids, scores in _predictions(classifier, loader, split.scored, adaptation):
        found = {level: scores[level].argmax(dim=1) for level in widths}
        if hierarchy:
            nodes = hierarchy.probabilities(scores)
            found |= {
                "node": hierarchy.deepest(nodes, (found["target"] >= known) & classifier.discovers),
                "near": hierarchy.near_leaf(nodes),
            }
            totals.index_add_(0, found["target"], nodes)
        places = upload(split.scored.searchsorted(ids), device)
        for name, values in found.items():
            answers[name][places] = values
    chosen = {name: ranks.sum(values).cpu().numpy() for name, values in answers.items()}

    tallies = {IMAGES + level: np.zeros((len(split.classes), width), np.int64) for level, width in widths.items()}
    for level in widths:
        np.add.at(tallies[IMAGES + level], (split.truth, chosen[level]), 1)
    results: dict[str, Any] = {"protocol": split.protocol, **score(tallies[IMAGES + "target"], known, split.protocol)}
    if hierarchy and split.tree and split.pools.tree:
        if parents is None and not split.drawn:
            # The novel categories' members are then the unlabelled images, which are not scored.
            totals.zero_()
            for _, scores in _predictions(classifier, loader, split.pools.unlabelled, None):
                totals.index_add_(0, scores["target"].argmax(dim=1), hierarchy.probabilities(scores))
        if parents is None:
            parents = hierarchy.place(ranks.sum(totals)[known:])
        scorer = TreeScorer(split.tree, split.classes, known)
        in_full_tree = np.array([split.tree.index[name] for name in split.pools.tree.names])
        results |= scorer.of_images(split.truth, chosen["target"], *in_full_tree[[chosen["node"], chosen["near"]]])
        results |= scorer.of_placement(tallies[IMAGES + "target"], parents)
        if "coarse" in widths:
            results |= scorer.of_coarse_level(tallies[IMAGES + "coarse"])
    results |= {"scored_on": split.scored_on, "images": len(split.scored), "split_hash": split.hash, "step": step}
    if adaptation:
        results["adaptation"] = adaptation.mode
    tallies |= {f"affinity_{level}": table.cpu().numpy() for level, table in classifier.affinities().items()}
    return Evaluation(results, tallies | {"classes": np.array(split.classes)}, parents)
