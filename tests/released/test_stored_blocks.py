"""A run that began before `model.train_blocks` goes on training the weights that it trained then."""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import losses
from safetensors.numpy import save_file

import taxoscope
from taxoscope.records.migrations.settings import upgraded_settings


@pytest.mark.parametrize(
    ("method", "network", "pretrained", "tensor", "blocks"),
    [
        ({"name": "tida", "last_block_only": True}, "resnet18", True, "live.backbone.network.fc", "all"),
        ({"name": "tida", "last_block_only": True}, "test_vit", True, "live.last.block.norm1.bias", None),
        ({"name": "tida", "last_block_only": False}, "test_vit", True, None, "all"),
        ({"name": "tida", "last_block_only": True}, "resnet18", False, "live.backbone.network.fc", None),
        ({"name": "mine:Mine"}, "test_vit", True, None, "all"),
        ({"name": "gcd"}, "test_vit", True, "final.learner.last.block.norm1.bias", None),
        ({"name": "gcd"}, "test_vit", False, "final.learner.last.block.norm1.bias", 1),
        ({"name": "gcd"}, "small_cnn", False, None, None),
    ],
)
def test_old_settings_gain_the_blocks_that_learned(tmp_path, method, network, pretrained, tensor, blocks):
    if tensor:
        (tmp_path / "checkpoints/step-2").mkdir(parents=True)
        save_file({f"state.{tensor}": np.zeros(1)}, tmp_path / "checkpoints/step-2/shard-0.safetensors")
    record = {"format": 2, "model": {"architecture": {"name": network, "pretrained": pretrained}}}
    settings = upgraded_settings({"model": {}, "method": method}, record, tmp_path)
    assert settings["model"].get("train_blocks") == blocks and "last_block_only" not in settings["method"]


def resume(run):
    with chdir(run.parent):  # The run names its backbone as ./vit.
        taxoscope.train(run / "config.json", run / ".shards", run)


def test_a_stored_run_on_a_last_block_is_scored_from_its_checkpoint_and_resumes(tmp_path, rank):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as tar:
        tar.extractall(tmp_path)
    run = tmp_path / "self_training"
    before, results = losses(run), json.loads((run / "results.json").read_text())
    for name in ("results.json", "model.safetensors"):
        (run / name).unlink()
    assert taxoscope.evaluate(run)["all"] == results["all"]
    shutil.rmtree(run / "checkpoints/step-4")
    rank(resume, run)
    assert "Resuming after step 2" in rank.said and losses(run) == pytest.approx(before, rel=1e-4)
