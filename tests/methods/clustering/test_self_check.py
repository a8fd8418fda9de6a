"""The share of labels that come back when they are hidden, where the right share is known."""

import json

import numpy as np
import pytest
from helpers import small_discovery, unsorted_photos

import taxoscope
from taxoscope.inference.self_check import verdict


def accuracy(apart, labelled=20, frames=1):
    """Three of four classes are known. Each row comes in `frames` copies that differ a little, as a burst's do."""
    random, truth = np.random.default_rng(0), np.arange(160) % 4
    rows = random.normal(size=(160, 48)) + apart * np.eye(48)[truth]
    given = np.where((truth < 3) & (np.arange(160) < 4 * labelled), truth, -1)
    rows = rows.repeat(frames, axis=0) + 0.02 * random.normal(size=(160 * frames, 48))
    return taxoscope.CategoryDiscovery().fit(rows, given.repeat(frames)).hidden_label_accuracy_


def test_clear_classes_come_back_and_too_few_labels_give_no_figure():
    assert accuracy(apart=12) == 100 and accuracy(apart=12, labelled=3) is None


@pytest.mark.parametrize("frames", [1, 4])
def test_noise_comes_back_by_chance_even_in_bursts(frames):
    assert (found := accuracy(apart=0, frames=frames)) < 50
    assert "unreliable" in verdict({"hidden_label_accuracy": found})["text"]


def test_the_results_and_the_report_have_it(vit_folder, tmp_path):
    unsorted_photos(tmp_path / "photos", labelled=6, unlabelled=6)
    taxoscope.discover(tmp_path / "photos", run := tmp_path / "run", overrides=small_discovery(vit_folder))
    assert json.loads((run / "results.json").read_text())["hidden_label_accuracy"] == 100
    assert "100% of your labels come back" in (page := (run / "report.html").read_text()) and "unreliable" not in page
