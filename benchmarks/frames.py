"""How much junk and how many copies are found, and how many good photos are taken for them, beside simple baselines.

python -m benchmarks.frames FOLDER... [--classes odd] [--fields] [--seed N]

A FOLDER holds good photos in a folder for each class. The limits were tuned on the even classes, in order of name.
"""

import argparse
import io
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from taxoscope.data.duplicates import counted_copies
from taxoscope.data.inspection import inspect_image
from taxoscope.data.quality import limits_for, verdicts
from taxoscope.data.sources.images import is_image_name, open_stored, standardise, stored_side

from .fields import imitations
from .spoiling import COPIES, JUNK, copy_of, encoded, spoil

LAPLACIAN_VARIANCE = 100  # the customary threshold


def _stored(file: bytes) -> bytes:
    return standardise(lambda: file, stored_side(224))[0]


def _baselines(stored: bytes) -> tuple[bool, bytes]:
    """Whether the Laplacian's variance is low, and the difference hash."""
    image = open_stored(stored).convert("L")
    grey, tiny = np.asarray(image, np.float32), np.asarray(image.resize((9, 8), Image.Resampling.LANCZOS))
    laplacian = grey[2:, 1:-1] + grey[:-2, 1:-1] + grey[1:-1, 2:] + grey[1:-1, :-2] - 4 * grey[1:-1, 1:-1]
    return laplacian.var() < LAPLACIAN_VARIANCE, np.packbits(tiny[:, 1:] > tiny[:, :-1]).tobytes()


def _first_equal(keys: Sequence[bytes]) -> np.ndarray:
    firsts: dict[bytes, int] = {}
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])


def _row(name: str, cells: Sequence[object]) -> None:
    print(f"  {name:<24}" + "".join(f"{cell:>12.1%}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells))


def _junk_table(measures: np.ndarray, kinds: np.ndarray, low_variance: np.ndarray) -> None:
    good = kinds == "good"
    limits = [limits_for(measures, good & (good.cumsum() % 4 == 0)), limits_for(measures), None]
    flags = [*(np.array(verdicts(measures, each)) != "" for each in limits), low_variance]
    _row("Flagged", ["labels", "no labels", "by default", "Laplacian"])
    for name, rows in [*((kind, kinds == kind) for kind in JUNK), ("all junk", ~good), ("good photos", good)]:
        _row(name, [flagged[rows].mean() for flagged in flags])


def _copy_table(
    stored: list[bytes], signatures: np.ndarray, hashes: list[bytes], kinds: np.ndarray, sources: np.ndarray
) -> None:
    rows, counted = np.arange(len(stored)), counted_copies(signatures, np.arange(len(stored)))
    answers = [np.where(counted < 0, rows, counted), _first_equal(stored), _first_equal(hashes)]
    _row("Joined to the original", ["ours", "equal bytes", "equal dHash"])
    for name, some in [*((kind, kinds == kind) for kind in COPIES), ("all copies", kinds != "good")]:
        _row(name, [(answer == answer[sources])[some].mean() for answer in answers])
    _row("copies joined to another", [((a != rows) & (a[sources[a]] != a[sources])).sum() for a in answers])
    _row("originals joined", [(answer != rows)[kinds == "good"].sum() for answer in answers])


def report(name: str, good: list[bytes], each: int, random: np.random.Generator) -> None:
    """`each` junk frames and copies of every kind. Originals that are joined may be the data's own duplicates."""
    kinds = np.array(["good"] * len(good) + [*JUNK, *COPIES] * each)
    sources = np.concatenate([np.arange(len(good)), random.integers(len(good), size=len(kinds) - len(good))])
    stored = list(good)
    for kind, source in zip(kinds[len(good) :], sources[len(good) :], strict=True):
        image = Image.open(io.BytesIO(good[source]))
        if kind in JUNK:
            stored.append(encoded(spoil(image, kind, random)))
        else:
            stored.append(good[source] if kind == "exact" else _stored(copy_of(image, kind, random)))
    began = time.process_time()
    records = [inspect_image(image) for image in good]
    cost = 1000 * (time.process_time() - began) / len(good)
    records = np.stack(records + [inspect_image(image) for image in stored[len(good) :]])
    low_variance, hashes = zip(*map(_baselines, stored), strict=True)
    print(f"\n{name}: {len(good):,} good photos at {cost:.1f} ms each, and {each} of each kind of junk and copy")
    rows = np.flatnonzero(~np.isin(kinds, COPIES))
    _junk_table(records["measures"][rows], kinds[rows], np.array(low_variance)[rows])
    rows = np.flatnonzero(~np.isin(kinds, JUNK))
    _copy_table(
        [stored[r] for r in rows], records["signature"][rows], [hashes[r] for r in rows], kinds[rows], sources[rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--classes", choices=["all", "even", "odd"], default="odd")
    parser.add_argument("--photos", type=int, default=2000, help="the most to take from a folder")
    parser.add_argument("--each", type=int, default=30, help="junk frames and copies of each kind")
    parser.add_argument(
        "--fields", action="store_true", help="also imitate other fields, from the last folder's photos"
    )
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for folder in given.folders:
        random = np.random.default_rng(given.seed)
        files = sorted(file for file in folder.rglob("*") if is_image_name(file.name))
        classes = sorted({file.parent.name for file in files})
        chosen = {"all": classes, "even": classes[::2], "odd": classes[1::2]}[given.classes]
        if not (files := [file for file in files if file.parent.name in chosen]):
            parser.error(f"{folder} has no photos in those classes. Give another folder, or --classes all.")
        files = [files[place] for place in random.permutation(len(files))[: given.photos]]
        report(str(folder), [_stored(file.read_bytes()) for file in files], given.each, random)
    if given.fields:
        for name, good in imitations(files, 10 * given.each, random).items():
            report(name, good, max(1, given.each // 3), random)


if __name__ == "__main__":
    main()
