"""Floors on real photos of three fields, at 126 pixels. Each lies a little below what was measured."""

import tarfile
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import ROOT

import taxoscope
from benchmarks.discovery import by_clustering, by_ward
from benchmarks.tasks import Task
from taxoscope.methods.clustering.tuning import TUNING

DATA = ROOT.parent / "shared/data"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.exists(), reason="needs the photos in ../shared/data")]


def long_tail(archive, field, classes, largest, folder):
    """Embed the field's commonest classes, cut to a tail that ends with 4 photos."""
    with tarfile.open(DATA / archive) as tar:
        tar.extractall(folder, [member for member in tar if member.name.startswith(field)], filter="data")
    groups = sorted((sorted(path.iterdir()) for path in (folder / field).iterdir()), key=lambda own: (-len(own), own))
    sizes = np.geomspace(largest, 4, classes).round().astype(int)
    files = [own[:: max(1, len(own) // size)][:size] for own, size in zip(groups, sizes, strict=False)]
    features = taxoscope.embed([file for own in files for file in own], "facebook/dinov2-small", 126).features
    return torch.from_numpy(features), np.repeat(np.arange(classes), list(map(len, files)))


def draw(features, truth, seed):
    """Half of the classes are known, mostly common ones. Each has up to eight labels."""
    random, count = np.random.default_rng(seed), truth.max() + 1
    truth, labels = (np.arange(count) + random.normal(0, count / 3, count)).argsort().argsort()[truth], truth * 0 - 1
    for label in range(count // 2):
        own = random.permutation(np.flatnonzero(truth == label))
        labels[own[: min(8, len(own) // 2)]] = label
    return Task("real", features, list(map(str, range(count))), count // 2, truth, labels)


@pytest.mark.parametrize(
    ("source", "floors"),
    [
        (("caltech30.tar.gz", "caltech30", 30, 60), (90, 84, 5)),
        (("fields.tar.gz", "fields/plankton", 20, 90), (72, 55, 0.8)),
        (("fields.tar.gz", "fields/camera_trap", 8, 150), (62, 20, 0)),
    ],
    ids=["caltech", "plankton", "camera trap"],
)
def test_accuracy_and_calibration(source, floors, tmp_path):
    photos = long_tail(*source, tmp_path)
    tasks = [draw(*photos, seed) for seed in range(6)]
    ours, wards = [by_clustering(task, TUNING) for task in tasks], list(map(by_ward, tasks))

    def mean(name, outcomes=ours):
        return fmean(figures[name] for figures in outcomes if name in figures)

    assert all(mean(name) >= floor for name, floor in zip(("All", "Novel", "rare classes found"), floors, strict=True))
    assert mean("All") > mean("All", wards) + 2
    assert mean("right, of those, %") >= 90 and mean("photos at 0.9 or more, %") > 10
