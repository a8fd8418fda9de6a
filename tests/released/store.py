"""Stores small files in today's formats: `python tests/released/store.py tests/released/format-N.tar.xz`.

Run it when a format's number rises, and never replace an archive that a release has shipped.
"""

import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import timm
import torch

import taxoscope
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.inference.stored import load_model, save_model
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun

sys.path.append(str(Path(__file__).parents[1]))
from helpers import photo_folder, unsorted_photos

SHORT = {"train.steps": 4, "train.batch_size": 8, "checkpoint.every": 2, "log.every": 1, "tracking.enabled": False}
SHORT |= {"train.precision": "fp32"}  # which every processor repeats
VIT = SHORT | {"model.backbone": "./vit", "model.image_size": 32}


def without_projector(run):
    """Its 17 MB would not suit a repository. Zeros compress, and prediction does not read them."""
    shutil.rmtree(run / "checkpoints")
    classifier, description = load_model(file := run / "model.safetensors")
    for weight in classifier.learner.projector.parameters():
        weight.data.zero_()
    save_model(file, classifier, description)


def make_everything():
    torch.manual_seed(0)
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 16}
    timm.models.save_for_hf(
        timm.create_model("test_vit", num_classes=0, **sizes), "vit", model_args=sizes, safe_serialization=True
    )
    Path("tree.csv").write_text("parent,child\nx,class00\ny,class01\nx,class02\ny,class03\n")
    photo_folder(Path("labelled"), train=6, test=2)
    for run, recipe, settings in (
        ("tida", "cifar100_tida", SHORT | {"model.backbone": "resnet10t", "model.widths": [4] * 4}),
        ("taxogcd", "cifar100_hier_taxogcd", VIT | {"split.known_classes": 2}),
        ("self_training", "cifar100_hier_taxoscope", VIT | {"split.known_classes": 2}),
    ):
        data = taxoscope.pack("labelled", f"{run}/.shards", taxonomy="tree.csv")
        taxoscope.train(recipe, data, run, overrides=settings)
    without_projector(Path("taxogcd"))
    unsorted_photos(Path("photos"), known=("heron", "egret"), novel=1, labelled=3, unlabelled=7)
    for seed in (1, 0):  # so that there is an earlier round
        taxoscope.discover("photos", "discover", overrides=VIT | {"seed": seed})
    shutil.copytree("discover", "reviewed")
    page = ReviewSession(DiscoveryRun(Path("reviewed")), None)
    page.act(page.stamp, lambda current, _: actions.rename(current, "novel-001", "ibis"))
    page.act(page.stamp, lambda current, _: actions.place(current, "ibis", "waders"))
    page.act(page.stamp, lambda current, _: actions.reject(current, [current.paths.index("unlabelled/0-5.png")]))
    for run in ("tida", "taxogcd", "self_training", "discover"):
        api.predict(run, "photos", f"{run}.csv")


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as tar, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make_everything()
        tar.add(".")
