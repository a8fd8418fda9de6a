"""The time to open the caches of features and of inspections, on synthetic entries in files of the usual sizes.

python -m benchmarks.cache [IMAGES ...]
"""

import os
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from taxoscope.cache import Store
from taxoscope.data.inspection import RECORD
from taxoscope.data.shards.derived import derived
from taxoscope.kernels.collectives import Ranks
from taxoscope.trainer.inputs import fill_together
from taxoscope.trainer.ranks.group import Group
from taxoscope.trainer.trunk_cache import TrunkCache

from .measuring import report, seconds

WIDTH = 384  # of DINOv2's small ViT
SEGMENT = 256  # entries in a file, as a CPU writes them. A GPU's files are larger.


def _fill(kind: str, digests: np.ndarray, entry_bytes: int) -> None:
    store = Store(kind)
    for start in range(0, len(digests), SEGMENT):
        store.put(dict.fromkeys(digests[start : start + SEGMENT].tolist(), bytes(entry_bytes)))
        store.flush()


def _features(shards: Any) -> float:
    """Time what a job does before its first step: open the cache, find nothing missing, and look again."""
    digests = shards.index["digest"]
    _fill("features-synthetic", digests, 2 * WIDTH)
    # With no images and no network, anything that was not found would raise.
    loader: Any = SimpleNamespace(shards=shards, views=SimpleNamespace(frame=None), chunk_size=16)
    trunk: Any = SimpleNamespace(width=WIDTH, tail=None)
    needs, group = [(np.arange(len(digests)), 1)], Group(Ranks(), torch.device("cpu"))
    return seconds(lambda: fill_together(TrunkCache(loader, trunk, 1, "synthetic"), needs, group, lambda: False))


def _inspections(shards: Any) -> float:
    _fill("synthetic", digests := shards.index["digest"], RECORD.itemsize)
    return seconds(lambda: derived(shards, np.arange(len(digests)), "synthetic", bytes))


def measure(images: int) -> dict[str, float]:
    shards = SimpleNamespace(index={"digest": np.random.default_rng(0).integers(2**64, size=images, dtype=np.uint64)})
    figures = {}
    for name, work in (("features_seconds", _features), ("inspections_seconds", _inspections)):
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, TAXOSCOPE_CACHE=scratch):
            figures[name] = work(shards)
    return figures


if __name__ == "__main__":
    report({count: measure(int(count)) for count in sys.argv[1:] or ("100000", "1000000")})
