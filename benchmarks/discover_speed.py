"""What `discover` costs beyond embedding, and how that grows with the photos.

python -m benchmarks.discover_speed whole PHOTOS CACHE    PHOTOS: a folder a class. CACHE: a new folder.
python -m benchmarks.discover_speed growth CIFAR100_SHARDS
python -m benchmarks.discover_speed rounds PHOTOS [KEY=VALUE ...]    PHOTOS: a folder a class, at any depth
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from taxoscope.data.sources.images import is_image_name
from taxoscope.data.sources.tables import read_records, write_table
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.trainer import recipes

from .measuring import DEVICE, report, seconds
from .tasks import Task, open_pool, write_folder


def _command_seconds(photos: Path, *words: object) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "taxoscope", "discover", photos, "--run", scratch, *map(str, words)]
        return seconds(lambda: subprocess.run(command, check=True, stdout=sys.stderr))


def whole(photos: str, cache: str) -> dict[str, Any]:
    """Against a plain loop over the files, with the model already loaded."""
    files, backbone = sorted(Path(photos).glob("*/*")), build_backbone(recipes.load("discover").model).eval().to(DEVICE)
    view = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])

    @torch.no_grad()
    def embed() -> None:
        for start in range(0, len(files), 8):
            backbone(
                torch.stack([view(Image.open(file).convert("RGB")) for file in files[start : start + 8]]).to(DEVICE)
            )

    embedding = seconds(embed)
    Path(cache).mkdir()
    os.environ["TAXOSCOPE_CACHE"] = cache
    command = _command_seconds(Path(photos), "split.known_classes=18", "split.label_fraction=0.2", "split.protocol=gcd")
    return {"photos": len(files), "embedding": embedding, "command": command, "ratio": command / embedding}


def growth(shards: str) -> dict[str, Any]:
    """From folders whose features are cached: 60 of 100 classes known, and a tenth of their photos labelled."""
    pool, times = open_pool(shards, 126, "train"), {}
    for count in (5_000, 50_000):
        rows, truth = np.arange(count), pool.shards.index["label"][:count]
        labels = np.where((truth < 60) & (rows % 10 == 0), truth, -1)
        task = Task("", pool.features[rows], pool.shards.manifest.classes, 60, truth, labels, pool, rows)
        with tempfile.TemporaryDirectory() as photos:
            write_folder(task, Path(photos))
            times[count] = _command_seconds(Path(photos), "model.image_size=126")
    return {"seconds": times, "ratio": times[50_000] / times[5_000]}


def _cost(photos: Path, run: Path, *words: str) -> dict[str, float]:
    """Of one whole command, its children included. Sizes are apparent ones, so a link counts as a copy."""

    def used() -> np.ndarray:
        usage, size = resource.getrusage(resource.RUSAGE_CHILDREN), sum(file.stat().st_size for file in run.rglob("*"))
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime, size])

    before, command = used(), [sys.executable, "-m", "taxoscope", "discover", photos, "--run", run, *words]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return dict(zip(("seconds", "cpu_seconds", "added_bytes"), (used() - before).tolist(), strict=True))


def rounds(source: str, *settings: str) -> dict[str, Any]:
    """1,000 photos, with eight labels for each of half the classes. Rounds label more by moves and by edits in turn."""
    files = sorted(file for file in Path(source).rglob("*") if is_image_name(file.name))
    files = [files[n] for n in np.random.default_rng(0).permutation(len(files))[:1000]]
    names = sorted({file.parent.name for file in files})
    members = {
        name: [f"{n}{file.suffix}" for n, file in enumerate(files) if file.parent.name == name] for name in names
    }
    with tempfile.TemporaryDirectory() as scratch:
        photos, run = Path(scratch) / "photos", Path(scratch) / "run"
        (photos / "unlabelled").mkdir(parents=True)
        for n, file in enumerate(files):
            shutil.copyfile(file, photos / f"unlabelled/{n}{file.suffix}")

        def move(name: str) -> None:
            (photos / name).mkdir()
            for member in members[name][:8]:
                (photos / "unlabelled" / member).rename(photos / name / member)

        def edit(name: str) -> None:
            columns = tuple((table := run / "assignments.csv").read_text().partition("\n")[0].split(","))
            rows, chosen = list(read_records(table, columns, columns)), {f"unlabelled/{m}" for m in members[name][:8]}
            cells = [row | {"category": name} if row["path"] in chosen else row for _, row in rows]
            write_table(table, columns, [list(row.values()) for row in cells])

        for name in names[::2]:
            move(name)
        first, later = _cost(photos, run, *settings), []
        for change, name in zip((move, edit, move, edit), names[1::2], strict=False):
            change(name)
            later.append(_cost(photos, run))
    return {"photos": len(files), "first": first, "label_only": later}


if __name__ == "__main__":
    report({"whole": whole, "growth": growth, "rounds": rounds}[sys.argv[1]](*sys.argv[2:]))
