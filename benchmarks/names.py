"""How often `--names` is right, on the categories that the clustering finds.

python -m benchmarks.names FIELDS

The list has the 208 classes of Caltech, CIFAR, the birds and the plankton. Nothing was tuned on these seeds.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np
import torch

from taxoscope.discovery.suggestions.encoder import Encoder
from taxoscope.discovery.suggestions.suggesting import FoundCategories, suggest
from taxoscope.methods.clustering.pipeline import cluster
from taxoscope.methods.clustering.placement import ancestry_of

from .discovery import centroids_of, placement_figures
from .judging import meanings
from .measuring import DEVICE, report
from .tasks import PARENTS, Task, draw, open_pools

TASKS = {
    "cifar": ["even", "tail", "many", "rare"],
    "caltech": ["many", "rare"],
    "plankton": ["tail"],
    "steel": ["even"],
}


def attempt(task: Task, encoder: Encoder, listed: list[str]) -> Iterator[tuple[str, list[float]]]:
    """Yield the name of each figure, and its value for each new category."""
    found, known = cluster(task.features, torch.from_numpy(task.labels)), tuple(task.classes[: task.known])
    main = meanings(task._replace(truth=task.truth[found.counted]), found.memory.categories.numpy())
    truths = {f"novel-{n}": task.classes[main[n]] for n in range(task.known, len(main))}
    tree = task.pool.tree and task.pool.tree.keeping(known)
    ancestry = ancestry_of(tree, known, centroids_of(task, found)) if tree else torch.empty(0)
    images = task.pool.shards, task.pool.ids[task.rows][found.counted]
    categories = FoundCategories([*known, *truths], task.known, *images, found.head, found.memory, tree, ancestry)

    def firsts(names: list[str]) -> dict[str, str]:
        return {row[0]: row[1] for row in reversed(suggest(encoder, categories, dict.fromkeys(names, "")).rows)}

    first = firsts(listed)
    yield "first_is_right", [100 * (first.get(category) == truth) for category, truth in truths.items()]
    yield "any_suggested", [100 * (category in first) for category in truths]
    without = {category: firsts([name for name in listed if name != truth]) for category, truth in truths.items()}
    yield "none_if_not_listed", [100 * (category not in own) for category, own in without.items()]
    for kind, parents in (("list", {}), ("tree", PARENTS)) if tree else ():
        places = suggest(encoder, categories, {name: parents.get(name, "") for name in listed}).parents
        for figure, value in zip(("true", "cpb"), placement_figures(task, main, places), strict=True):
            yield f"placed_by_a_{kind}_{figure}", [value] * len(truths)


def main(folder: str) -> None:
    pools, encoder = open_pools(folder, tuning=False), Encoder("timm/ViT-B-16-SigLIP", DEVICE)
    listed = {
        name for field in ("caltech", "cifar", "cub", "plankton") for name in pools[field].shards.manifest.classes
    }
    for source, shapes in TASKS.items():
        figures, names = defaultdict(list), sorted({*listed, *pools[source].shards.manifest.classes})
        for seed, shape in enumerate(shapes, 500):
            for name, values in attempt(draw(pools[source], source, shape, seed), encoder, names):
                figures[name] += values
        counts = {"names": len(names), "categories": len(figures["first_is_right"])}
        report({"photos": source, **counts, **{name: fmean(own or [np.nan]) for name, own in figures.items()}})


if __name__ == "__main__":
    main(*sys.argv[1:])
