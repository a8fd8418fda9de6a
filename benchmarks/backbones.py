"""Which backbone and which view `discover` should take: accuracy against time.

python -m benchmarks.backbones CALTECH_SHARDS CUB_SHARDS [PHOTOS_A_CLASS]
"""

import sys
import time
from itertools import product
from statistics import fmean, median

import numpy as np
import torch

from taxoscope.data.shards import Shards
from taxoscope.evaluation.scores import score
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.trainer import recipes

from .discovery import confusion, surveyed
from .measuring import report
from .tasks import Pool, Task, embedded

BACKBONES, DRAWS, LABELS = ("facebook/dinov2-small", "facebook/dinov2-base"), 10, 5


def first_of_each(data: str, count: int, backbone: str, whole_frame: bool) -> Pool:
    classes = (shards := Shards(data)).index["label"]
    ids = np.concatenate([np.flatnonzero(classes == label)[:count] for label in np.unique(classes)])
    return embedded(shards, ids, 224, backbone=backbone, whole_frame=whole_frame)


def accuracy(pool: Pool) -> dict[str, float]:
    """Of the nearest other photo's class, and of the survey when half of the classes have five labels."""
    nearest = (pool.features @ pool.features.T).fill_diagonal_(-1).argmax(dim=1)
    count, scores = len(pool.shards.manifest.classes), []
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        truth, labels = random.permutation(count)[pool.truth], np.full(len(pool.ids), -1)
        for label in range(count // 2):
            labels[random.permutation(np.flatnonzero(truth == label))[:LABELS]] = label
        task = Task("", pool.features, list(map(str, range(count))), count // 2, truth, labels)
        chosen = surveyed(task).targets.argmax(dim=1).numpy()
        scores.append(score(confusion(truth[labels < 0], chosen[labels < 0]), count // 2, "gcd"))
    means = {name: fmean(found[name] for found in scores) for name in ("all", "novel")}
    return {"nearest_neighbour": 100 * float((pool.truth[nearest] == pool.truth).mean()), **means}


@torch.no_grad()
def cpu_seconds(backbone: str) -> float:
    """For one photo, summed over the cores."""
    network, times = build_backbone(recipes.load("discover", {"model.backbone": backbone}).model).eval(), []
    for _ in range(3):
        began = time.process_time()
        network(torch.rand(8, 3, 224, 224))
        times.append((time.process_time() - began) / 8)
    return median(times)


def main(caltech: str, cub: str, count: str = "16") -> None:
    for backbone, whole_frame in product(BACKBONES, (False, True)):
        for name, data in (("caltech", caltech), ("cub", cub)):
            figures = accuracy(first_of_each(data, int(count), backbone, whole_frame))
            report({"backbone": backbone, "whole_frame": whole_frame, "photos": name, **figures})
    report({backbone: cpu_seconds(backbone) for backbone in BACKBONES})


if __name__ == "__main__":
    main(*sys.argv[1:])
