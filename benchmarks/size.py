"""How `pack`, a pass through the loader and `predict` grow with the number of images.

python -m benchmarks.size all [FEW MANY]
"""

import io
import json
import resource
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import taxoscope

BATCH, PER_TAR = 1024, 10_000


def _write_tars(folder: Path, count: int) -> None:
    """Distinct 8-pixel PNGs of 100 classes. Tars, since a million small files would time the file system."""
    folder.mkdir()
    for start in range(0, count, PER_TAR):
        with tarfile.open(folder / f"{start}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, pixels in enumerate(np.random.default_rng(start).integers(256, size=(PER_TAR, 8, 8)), start):
                Image.fromarray(pixels.astype(np.uint8)).convert("RGB").save(png := io.BytesIO(), "PNG")
                for suffix, content in (("png", png.getvalue()), ("cls", str(number % 100).encode())):
                    (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def _pass(folder: Path) -> None:
    import torch

    from taxoscope.data.loader import Stream
    from taxoscope.kernels.collectives import Ranks
    from taxoscope.trainer import recipes
    from taxoscope.trainer.inputs import make_loader
    from taxoscope.trainer.job import prepare

    job = prepare(recipes.load("digits_tida", {"split.protocol": "gcd"}), str(folder / "shards"), folder / "none", 1)
    loader = make_loader(job, torch.device("cpu"), Ranks())
    loader.cached = loader.images()  # or a set this small would stay in memory, decoded
    for _ in loader.batches({"unlabelled": Stream(BATCH, ("weak",))}, range(len(job.shards.index) // BATCH)):
        pass


def one(work: str, folder: str) -> dict[str, float]:
    """In a process of its own. Time leaves out imports, and memory is the peak of any one process."""
    root = Path(folder)
    if work != "pack":
        import taxoscope.trainer.inputs  # noqa: F401
    began = time.perf_counter()
    {
        "pack": lambda: pack(root / "tars", root / "shards"),
        "pass": lambda: _pass(root),
        "predict": lambda: predict(root.parent / "run", root / "shards", root / "out.csv"),
    }[work]()
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"seconds": time.perf_counter() - began, "bytes": 1024 * peak}
