"""Stores a run of `discover` with two rounds and corrections, as the `taxoscope` that Python imports makes it.

PYTHONPATH=CHECKOUT python tests/released/store_corrected.py tests/released/corrected-N.tar.xz

It uses only the commands and the review page's routes, so that it runs on any release.
"""

import csv
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import timm
import torch

import taxoscope

sys.path.append(str(Path(__file__).parents[1]))
from helpers import TAXOSCOPE, photo, table, unsorted_photos
from review_server import serving

SETTINGS = {"model.backbone": "./vit", "model.image_size": 32, "train.precision": "fp32", "classes": 4}
HAS_PAGE = subprocess.run([*TAXOSCOPE, "review", "--help"], capture_output=True).returncode == 0


def type_into_table(changes):
    rows = table(file := Path("run/assignments.csv"))
    with file.open("w", newline="") as out:
        cells = ((row | {"category": changes.get(row["path"], row["category"])}).values() for row in rows)
        csv.writer(out).writerows([rows[0], *cells])


def on_the_page(*actions):
    with serving("run") as page:
        for kind, path, details in actions:
            names = [category["name"] for category in page.get("overview")["categories"]]
            (found,) = (p for name in names for p in page.get("photos", category=name)["photos"] if p["path"] == path)
            about = {"names": [found["category"]]} if kind in ("rename", "place") else {"photos": [found["id"]]}
            page.act(kind, **about, **details)


def make():
    torch.manual_seed(0)
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 16}
    network = timm.create_model("test_vit", num_classes=0, **sizes)
    timm.models.save_for_hf(network, "vit", model_args=sizes, safe_serialization=True)
    unsorted_photos(Path("photos/train"), known=("heron", "egret"), novel=2, labelled=4, unlabelled=9)
    for tint, name in enumerate(("heron", "egret")):
        photo(Path(f"photos/test/{name}/{tint}.png"), 50, tint)
    settings = SETTINGS | ({} if HAS_PAGE else {"train.steps": 4, "train.batch_size": 8, "tracking.enabled": False})
    taxoscope.discover("photos", "run", overrides=settings)
    type_into_table({"train/unlabelled/0-5.png": "egret"})
    if HAS_PAGE:
        on_the_page(
            ("rename", "train/unlabelled/2-0.png", {"to": "ibis"}),
            ("place", "train/unlabelled/2-0.png", {"to": "waders"}),
            ("reject", "train/unlabelled/1-6.png", {}),
        )
    taxoscope.discover("photos", "run", labels=None if HAS_PAGE else "run/assignments.csv", overrides=settings)
    if HAS_PAGE:
        on_the_page(("move", "train/unlabelled/0-7.png", {"to": "stork"}))
    type_into_table({"train/unlabelled/1-8.png": "heron"})
    origin = Path("run/.origin.json")
    if origin.exists():
        origin.write_text(origin.read_text().replace(str(Path.cwd()), "/gone"))


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as tar, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make()
        tar.add(".")
