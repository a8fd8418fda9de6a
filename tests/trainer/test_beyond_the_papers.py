"""What `train` offers that neither paper has."""

import json
from unittest import mock

import numpy as np
import pytest
from helpers import SHORT, assert_same_bits, checkpoint_tensors, command, photo, photo_folder
from safetensors.numpy import load_file

import taxoscope

QUIET = {"tracking.enabled": False, "method.sweep_every": 0}


@pytest.mark.parametrize("views", [0, 2])
def test_tida_trains_the_last_block_of_a_pretrained_vit_under_the_gcd_protocol(rank, vit_folder, tmp_path, views):
    data = taxoscope.pack(photo_folder(tmp_path / "in", classes=5, test=0, size=(32, 32)), tmp_path / "data")
    settings = SHORT | {"model.backbone": str(vit_folder), "model.image_size": 32, "split.known_classes": 3}
    settings |= {"train.steps": 7, "train.lr": 0.01, "method.cache_views": views}
    results = rank(taxoscope.train, "cifar100_gcd_tida", data, tmp_path / "run", overrides=settings)
    assert (results["protocol"], results["images"]) == ("gcd", 35) and results["all"] >= 80
    before, after = load_file(vit_folder / "model.safetensors"), load_file(tmp_path / "run/model.safetensors")
    # Some weights grew, which weight decay alone would not do.
    assert (abs(after["last.block.mlp.fc1.weight"]) > abs(before["blocks.5.mlp.fc1.weight"])).any()
    assert (after["backbone.network.blocks.4.mlp.fc1.weight"] == before["blocks.4.mlp.fc1.weight"]).all()


def test_the_estimated_prior_ends_nearer_the_truth_than_uniform(rank, tmp_path):
    sizes = np.array([100, 10, 50, 20])
    for tint, size in enumerate(sizes):
        for number in range(size + 4 * (tint < 3)):
            photo(tmp_path / f"in/{tint if number >= size else 'unlabelled'}/{tint}-{number}.png", number, tint, (8, 8))
    settings = QUIET | {"classes": 4, "method.prior": "estimated", "train.steps": 100, "train.batch_size": 32}
    rank(
        taxoscope.train,
        "digits_tida",
        taxoscope.pack(tmp_path / "in", tmp_path / "data"),
        tmp_path / "run",
        overrides=settings,
    )
    prior, truth = np.exp(checkpoint_tensors(tmp_path / "run", 100)["state.log_prior"][0, :4]), sizes / sizes.sum()
    assert np.abs(prior / prior.sum() - truth).sum() < 0.5 * np.abs(0.25 - truth).sum()


def test_train_counts_the_classes_and_resumes_with_that_count(rank, tmp_path):
    for number in range(200):
        photo(tmp_path / f"in/{number % 6}/{number}.png", number, number % 6, (8, 8))
    data = taxoscope.pack(tmp_path / "in", tmp_path / "data")
    settings = QUIET | {"classes": "auto", "split.label_fraction": 0.3, "train.steps": 2}
    results = rank(taxoscope.train, "digits_tida", data, tmp_path / "run", overrides=settings)
    assert results["estimate"]["classes"] == json.loads((tmp_path / "run/config.json").read_text())["classes"] == 6
    (tmp_path / "run/results.json").unlink()
    assert rank(taxoscope.train, "digits_tida", data, tmp_path / "run", overrides=settings) == results
    assert "Clustering" not in rank.said


def test_a_dry_run_prints_the_split_and_an_estimate_and_stores_nothing(digits, one_rank, rank, tmp_path):
    arguments = "train", "digits_tida", "--data", digits, "train.steps=20"
    assert "Give --run DIR" in command(*arguments, status=2, cwd=tmp_path).stderr
    done = command(*arguments, "--dry-run", cwd=tmp_path)
    split = json.loads((one_rank / "run.json").read_text())["split"]
    assert f"{split['hash']}: {split['labelled']} labelled" in done.stdout and "for 20 steps" in done.stdout
    settings = {"train.steps": 10**6, "method.sweep_every": 0, "log.evaluate_every": 0}
    found = rank(taxoscope.train, "digits_tida", digits, tmp_path / "run", overrides=settings, dry_run=True)
    assert found["hours"] == pytest.approx(found["step_seconds"] * 10**6 / 3600, rel=0.05)
    stored = sum(tensor.nbytes for tensor in checkpoint_tensors(one_rank, 20).values())
    assert found["checkpoint_gb"] * 2**30 == pytest.approx(stored, rel=0.01) and not list(tmp_path.iterdir())


def test_a_dry_run_estimates_the_phases_before_training_and_refuses_a_full_disk(rank, vit_folder, tmp_path):
    data = taxoscope.pack(photo_folder(tmp_path / "in", test=0, size=(31, 31)), tmp_path / "data")
    settings = {"model.backbone": str(vit_folder), "model.image_size": 32, "split.known_classes": 2}
    settings |= {"classes": "auto", "method.cache_views": 3, "train.batch_size": 8}
    found = rank(taxoscope.train, "cifar100_taxoscope", data, overrides=settings, dry_run=True)
    assert list(found["phases"]) == ["counting", "caching", "preparation", "steps", "scoring"]
    assert found["hours"] == pytest.approx(sum(found["phases"].values()) / 3600)
    # Three views of 40 images each have six rows of 64 halves: five normalised tokens and the class token.
    assert found["cache_gb"] * 2**30 == 3 * 40 * (6 * 64 * 2)
    with pytest.raises(taxoscope.TaxoscopeError, match="has no room for"):
        rank(dry_run_on_a_full_disk, data, settings | {"classes": 4})


def dry_run_on_a_full_disk(data, settings):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000, total=2000)):
        taxoscope.train("cifar100_taxoscope", data, overrides=settings, dry_run=True)


def train_and_count_saved_bytes(data, run, settings):
    import torch

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes * (x.dim() == 4)) or x, lambda x: x):
        taxoscope.train("cifar100_tida", data, run, overrides=settings)
    return sum(saved)


def test_activation_checkpointing_keeps_less_and_changes_no_bit(rank, digits, tmp_path):
    settings = QUIET | {"model.backbone": "resnet10t", "model.widths": [16] * 4, "model.image_size": 16}
    settings |= {"train.steps": 2, "train.batch_size": 8, "split.scored_per_class": 1}
    plain, lean = (
        rank(train_and_count_saved_bytes, digits, tmp_path / str(on), settings | {"checkpoint.activations": on})
        for on in (False, True)
    )
    assert lean < 0.8 * plain
    assert_same_bits(checkpoint_tensors(tmp_path / "False", 2), checkpoint_tensors(tmp_path / "True", 2))
    with pytest.raises(taxoscope.TaxoscopeError, match="small_cnn cannot compute its activations again"):
        rank(taxoscope.train, "digits_tida", digits, tmp_path / "run", overrides={"checkpoint.activations": True})
