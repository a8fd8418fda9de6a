"""The command itself, on long-tailed folders with junk, copies and a burst, and `predict` on a later batch.

python -m benchmarks.discover_photos CALTECH_SHARDS CUB_SHARDS [TASKS_OF_EACH]
"""

import io
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

import taxoscope
from taxoscope.data.sources.tables import read_records

from .discovery import later_batch
from .judging import found_classes
from .measuring import report
from .spoiling import COPIES, JUNK, burst, copy_of, encoded, spoil
from .tasks import Task, draw, open_pool, write_folder

FIRST_SEED, BURST = 300, 12
Rows = dict[str, dict[str, str]]  # of assignments.csv, by path


def _add_faults(task: Task, photos: Path, hidden: dict[str, int]) -> tuple[list[str], dict[str, str], list[str]]:
    """Returns the paths of the junk, each copy's original, and the frames of one burst of a common class."""
    random, junk, copies = np.random.default_rng(0), [], {}

    def written(name: str, content: bytes) -> str:
        (photos / (path := f"unlabelled/{name}.jpg")).write_bytes(content)
        return path

    sources = iter(random.permutation(list(hidden)).tolist())
    for number, kind in enumerate(2 * JUNK):
        junk.append(written(f"junk-{number}", encoded(spoil(Image.open(photos / next(sources)), kind, random))))
    for number, kind in enumerate(3 * COPIES):
        source = next(sources)
        copies[written(f"copy-{number}", copy_of(Image.open(photos / source), kind, random))] = source
    source = next(path for path in sources if hidden[path] == np.bincount(task.truth).argmax())
    frames = burst(Image.open(photos / source), BURST, random)
    return junk, copies, [written(f"burst-{n}", encoded(frame, "JPEG")) for n, frame in enumerate(frames)]


def _categories_made_of(paths: list[str], rows: Rows) -> int:
    sizes, own = (Counter(rows[path]["category"] for path in some) for some in (rows, paths))
    return sum(2 * count > sizes[category] for category, count in own.items())


def attempt(task: Task) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        photos, run = Path(scratch) / "photos", Path(scratch) / "run"
        hidden = write_folder(task, photos)
        junk, copies, frames = _add_faults(task, photos, hidden)
        taxoscope.discover(photos, run, overrides=["model.backbone=facebook/dinov2-small"])
        columns = ("path", "category", "quality", "duplicate_of")
        rows = {row["path"]: row for _, row in read_records(run / "assignments.csv", columns, columns)}
        predictor, unfamiliar = taxoscope.load(run), {}
        for name, later in later_batch(task).items():
            images = [Image.open(io.BytesIO(file)) for file in task.pool.shards.read(task.pool.ids[later[:100]])]
            if images:
                unfamiliar[f"{name}_called_unfamiliar"] = 100 * fmean(
                    r["unfamiliar"] for r in predictor.predict(images)
                )

    def counted(path: str) -> str:
        return rows[path]["duplicate_of"] or path

    chosen = task.labels.copy()
    chosen[chosen < 0] = np.unique([rows[path]["category"] for path in hidden], return_inverse=True)[1]
    found, rare = found_classes(task, chosen)
    return {
        "junk_flagged": 100 * fmean(bool(rows[path]["quality"]) for path in junk),
        "good_flagged": 100 * fmean(bool(rows[path]["quality"]) for path in hidden),
        "categories_of_junk": _categories_made_of(junk, rows),
        "copies_joined": 100 * fmean(counted(copy) == counted(source) for copy, source in copies.items()),
        "categories_of_the_burst": _categories_made_of(frames, rows),
        "new_classes_found": 100 * found.mean(),
        "rare_classes_found": 100 * found[rare].mean(),
        **unfamiliar,
    }


def main(caltech: str, cub: str, count: str = "3") -> None:
    for source, data in (("caltech", caltech), ("cub", cub)):
        pool = open_pool(data, 224)
        for seed in range(FIRST_SEED, FIRST_SEED + int(count)):
            report({"task": (task := draw(pool, source, "rare", seed)).name, **attempt(task)})


if __name__ == "__main__":
    main(*sys.argv[1:])
