"""The time to open the caches of features and of inspections, on synthetic entries in files of the usual sizes.

python -m benchmarks.cache [IMAGES ...]
"""

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from taxoscope.data.inspection import RECORD
from taxoscope.data.shards import derived
from taxoscope.inference.segments import entry_type, write_segment
from taxoscope.trainer.trunk_cache import TrunkCache

from .measuring import report, seconds

WIDTH = 384  # of DINOv2's small ViT
SEGMENT = 256  # entries in a file, as a CPU writes them. A GPU's files are ten times as large.


def _features(shards: Any, folder: Path) -> float:
    """Time what a job does before its first step: open the cache, find nothing missing, and look again."""
    digests = shards.index["digest"]
    (folder := folder / "features-synthetic").mkdir()
    for start in range(0, len(digests), SEGMENT):
        entries = np.ones(len(digests[start : start + SEGMENT]), entry_type((WIDTH,)))
        entries["digest"] = digests[start : start + SEGMENT]
        write_segment(folder, 0, entries)
    # With no images and no network, anything that was not found would raise.
    loader: Any = SimpleNamespace(shards=shards, views=SimpleNamespace(frame=None), chunk_size=16)
    trunk: Any = SimpleNamespace(width=WIDTH, tail=None)

    def start_up() -> None:
        cache = TrunkCache(loader, trunk, 1, "synthetic")
        cache.fill([(np.arange(len(digests)), 1)])
        cache.open()

    return seconds(start_up)


def _inspections(shards: Any, folder: Path) -> float:
    digests = shards.index["digest"]
    for start in range(0, len(digests), derived._SEGMENT):
        part = digests[start : start + derived._SEGMENT]
        derived._store(folder / "synthetic", part, [bytes(RECORD.itemsize)] * len(part))
    return seconds(lambda: derived.derived(shards, np.arange(len(digests)), "synthetic", bytes))


def measure(images: int) -> dict[str, float]:
    shards = SimpleNamespace(index={"digest": np.random.default_rng(0).integers(2**64, size=images, dtype=np.uint64)})
    figures = {}
    for name, work in (("features_seconds", _features), ("inspections_seconds", _inspections)):
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, TAXOSCOPE_CACHE=scratch):
            figures[name] = work(shards, Path(scratch))
    return figures


if __name__ == "__main__":
    report({count: measure(int(count)) for count in sys.argv[1:] or ("100000", "1000000")})
