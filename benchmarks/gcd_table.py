"""Methods on a pretrained ViT beside k-means on its frozen features. Running it again resumes.

python -m benchmarks.gcd_table SHARDS RUNS cifar100_lt|cifar100_hier|cub SEEDS METHODS [KEY=VALUE ...]

METHODS is some of simgcd,taxogcd,taxoscope. Unless keys say otherwise, the runs are short ones of DINOv2-S.
"""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans

import taxoscope
from taxoscope.evaluation.scores import score
from taxoscope.inference.devices import has_bfloat16
from taxoscope.kernels.collectives import Ranks
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.storage import write_json
from taxoscope.trainer.inputs import make_loader
from taxoscope.trainer.job import reopen
from taxoscope.trainer.trunk_cache import TrunkCache

from .measuring import DEVICE

SIZES = [
    "model.backbone=facebook/dinov2-small",
    "model.image_size=126",
    "method.cache_views=2",
    "train.steps=600",
    "train.batch_size=64",
    "checkpoint.keep=1",
    "tracking.enabled=false",
]
SHORT = ["method.initialise=data", "method.backbone_rate=0.03"]  # which the papers' methods need in so few steps

ADAPTATIONS = {
    "taxogcd": {"adapted": False},
    "taxoscope": {"adapted": False, "adapted_on_the_stream": True},
}  # whether each is cumulative


@torch.no_grad()
def k_means(run: Path, seed: int) -> dict[str, Any]:
    """Told K. The methods see only the training images, and the papers fit k-means to those that are scored."""
    job = reopen(run, None)
    split, backbone = job.split, build_backbone(job.config.model).cut(1).to(DEVICE)
    backbone.mixed_precision = has_bfloat16(DEVICE)
    loader = make_loader(job, DEVICE, Ranks())
    cache, training = TrunkCache(loader, backbone, 1), np.union1d(split.pools.labelled, split.pools.unlabelled)
    cache.fill([(training, 1), (split.scored, 1)])
    loader.cached = cache.open()

    def features(ids: np.ndarray) -> np.ndarray:
        tokens = (views[0] for _, views in loader.scan(ids, ("centre",), "k-means"))
        return F.normalize(torch.cat([backbone(chunk) for chunk in tokens])).cpu().numpy()

    scored, rows = features(split.scored), {}
    for row, fitted in (("k_means", features(training)), ("k_means_transductive", scored)):
        confusion = np.zeros((len(split.classes),) * 2, np.int64)
        chosen = KMeans(len(split.classes), n_init=3, random_state=seed).fit(fitted).predict(scored)
        np.add.at(confusion, (split.truth, chosen), 1)
        rows[row] = score(confusion, len(split.pools.known), split.protocol)
    return rows


def _trained(shards: str, run: Path, data: str, method: str, overrides: list[str]) -> dict[str, Any]:
    overrides = [*SHORT * (method != "taxoscope"), *overrides]
    rows = {method: taxoscope.train(f"{data}_{method}", shards, run, overrides=overrides)}
    for name, cumulative in ADAPTATIONS.get(method, {}).items():
        rows[f"{method}_{name}"] = taxoscope.evaluate(run, adapt=True, cumulative=cumulative)
    return rows


def _kept(file: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not file.exists():
        write_json(file, measure())
    return dict(json.loads(file.read_text()))


def one_seed(shards: str, runs: Path, data: str, seed: int, methods: str, overrides: tuple[str, ...]) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    for method in methods.split(","):
        run, settings = runs / f"{data}_{method}-{seed}", [*SIZES, f"seed={seed}", *overrides]
        rows |= _kept(run.with_suffix(".json"), partial(_trained, shards, run, data, method, settings))
    return _kept(runs / f"{data}_k_means-{seed}.json", partial(k_means, run, seed)) | rows


def main(shards: str, runs: str, data: str, seeds: str, methods: str, *overrides: str) -> None:
    results = [one_seed(shards, Path(runs), data, int(seed), methods, overrides) for seed in seeds.split(",")]
    for row, first in results[0].items():
        cells = []
        for name in (name for name, value in first.items() if isinstance(value, float)):
            values = [result[row][name] for result in results]
            cells.append(
                f"{name} {statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")
            )
        print(f"{row}: {', '.join(cells)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
