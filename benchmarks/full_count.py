"""ImageNet-1k's recipes at its full count of images, on two ranks: each phase's time, memory and signs of progress.

python -m benchmarks.full_count FOLDER [IMAGES ...]

The images are 8 pixels wide, of 1,000 classes, in tars that are sorted by class and laid out as timm's. The backbones
are tiny, and train for a few steps. FOLDER keeps the tars, 2.7 GB at the full count, and each finished measurement.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from taxoscope import console

CLASSES, TARS, FULL, TESTED = 1000, 128, 1_281_167, 50_000
FEW_STEPS = ["train.steps=4", "model.image_size=8", "tracking.enabled=false"]


def _write_tar(path: Path, first: int, last: int, total: int) -> None:
    patterns = np.random.default_rng(0).integers(200, size=(CLASSES, 8, 8, 3), dtype=np.uint8)
    noise = np.random.default_rng([first, total]).integers(56, size=(last - first, 8, 8, 3), dtype=np.uint8)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(first, last):
            label = number * CLASSES // total
            Image.fromarray(patterns[label] + noise[number - first]).save(png := io.BytesIO(), "PNG", compress_level=0)
            for suffix, content in (("cls", str(label).encode()), ("png", png.getvalue())):
                (member := tarfile.TarInfo(f"{total}_{number}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))


def foreign_tars(folder: Path, images: int) -> Path:
    if not (tars := folder / f"tars-{images}").exists():
        (scratch := tars.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
        work = [
            (scratch / f"set-{split}-{number:04d}.tar", first, last, total)
            for split, total, count in (("train", images, TARS), ("validation", images * TESTED // FULL, 8))
            for number, (first, last) in enumerate(pairwise(total * n // count for n in range(count + 1)))
        ]
        with ProcessPoolExecutor() as pool:
            list(pool.map(_write_tar, *zip(*work, strict=True)))
        scratch.rename(tars)
    return tars


def tiny_vit(folder: Path) -> Path:
    import timm
    import torch

    torch.manual_seed(0)
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 8, "patch_size": 4}
    network = timm.create_model("test_vit", num_classes=0, **sizes)
    timm.models.save_for_hf(network, folder / "vit", model_args=sizes, safe_serialization=True)
    return folder / "vit"


def _be_rank(out: str, *command: str) -> None:
    """Run the command line, and note the time within each progress bar and the peak memory at its end."""
    from taxoscope.launcher.cli import app
    from taxoscope.processes import collect_seldom, leave

    from .measuring import peak_gb

    phases: dict[str, dict[str, float]] = defaultdict(lambda: {"seconds": 0})
    display = console._display

    @contextmanager
    def timed(title: str, total: int, start: int) -> Iterator[Any]:
        began = time.monotonic()
        with display(title, total, start) as show:
            yield show
        phases[title.lower()]["seconds"] += time.monotonic() - began
        phases[title.lower()]["peak_gb"] = peak_gb()

    console._display = timed
    collect_seldom()
    app(list(command), standalone_mode=False)
    Path(f"{out}-{os.environ['RANK']}").write_text(json.dumps({"phases": phases, "peak_gb": peak_gb()}))
    leave(0)


def measure(recipe: str, tars: Path, settings: list[str], images: int) -> dict[str, Any]:
    shutil.rmtree(run := tars.with_name(f"run-{recipe}-{images}"), ignore_errors=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = ["--nproc-per-node=2", "-m", "--", "benchmarks.full_count", "rank", f"{run}.rank"]
    command = [*launcher, *rank, "train", recipe, "--data", str(tars), "--run", str(run), *FEW_STEPS, *settings]
    times = [time.monotonic()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout or ():
            times.append(time.monotonic())
            print(f"{times[-1] - times[0]:5.0f} s  {line}", end="", file=sys.stderr, flush=True)
    if job.returncode:
        sys.exit(f"{recipe} ended with status {job.returncode}.")
    times.append(time.monotonic())
    ranks = [json.loads(Path(f"{run}.rank-{number}").read_text()) for number in range(2)]
    return {
        "phases": ranks[0]["phases"],
        "seconds": times[-1] - times[0],
        "microseconds_an_image": 1e6 * (times[-1] - times[0]) / images,
        "peak_gb": max(rank["peak_gb"] for rank in ranks),
        "longest_silence_seconds": max(later - earlier for earlier, later in pairwise(times)),
        "all": json.loads((run / "results.json").read_text())["all"],
    }


def main(place: str, *counts: str) -> None:
    from .measuring import report

    folder = Path(place)
    folder.mkdir(parents=True, exist_ok=True)
    backbones = {"imagenet1k_tida": "small_cnn", "imagenet1k_taxoscope": tiny_vit(folder)}
    figures: dict[str, dict[int, Any]] = {recipe: {} for recipe in backbones}
    for images in map(int, counts or (128_000, FULL)):
        for recipe, backbone in backbones.items():
            if not (kept := folder / f"{recipe}-{images}.json").exists():
                found = measure(recipe, foreign_tars(folder, images), [f"model.backbone={backbone}"], images)
                kept.write_text(json.dumps(found))
            figures[recipe][images] = json.loads(kept.read_text())
    report(figures)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    _be_rank(*sys.argv[2:]) if sys.argv[1] == "rank" else main(*sys.argv[1:])
