"""TIDA's recipes have changed since release 1, whose runs still resume from the command that began them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import losses

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.launcher import api

# As `store.py` gave them. The precision is the one that `auto` chose.
TYPED = {"train.steps": 4, "train.batch_size": 8, "checkpoint.every": 2, "log.every": 1, "tracking.enabled": False}
TYPED |= {"model.backbone": "resnet10t", "model.widths": [4] * 4, "train.precision": "fp32"}
RELEASE_1 = {"method.pool_passes": True, "model.zero_init_last": True, "method.prior": "depleted"}


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(tmp_path, [member for member in tar if member.name.startswith("./tida/")])
    return tmp_path / "tida"


@pytest.fixture
def train(old, rank):
    def call(run, settings=None):
        rank(taxoscope.train, "cifar100_tida", old / ".shards", run, overrides=TYPED | (settings or {}))
        return losses(run)

    return call


def test_the_same_command_resumes_as_the_run_began_again_and_again(old, train, rank):
    before = losses(old)
    for lost, start in ((["step-4"], "Resuming after step 2"), (["step-2", "step-4"], "Starting")):
        for name in lost:
            shutil.rmtree(old / "checkpoints" / name)
        (old / "results.json").unlink()
        assert train(old) == pytest.approx(before, rel=1e-3)
        assert start in rank.said and "with: model.zero_init_last=true method.pool_passes=true" in rank.said
        assert json.loads((old / "config.json").read_text())["method"]["pool_passes"] is True
    with pytest.raises(TaxoscopeError, match=r"a change of train\.lr from 0\.5 to 0\.1\."):
        train(old, {"train.lr": 0.1})
    with pytest.raises(TaxoscopeError, match=r"a change of .*method\.coarse from 0\.2 to 0"):
        taxoscope.train("cifar100_trssl", old / ".shards", old, overrides=TYPED)


def test_a_new_run_differs_unless_it_asks_and_is_never_pooled_with_an_old_one(old, train, rank, tmp_path):
    assert train(tmp_path / "asked", RELEASE_1) == pytest.approx(losses(old), rel=1e-3)
    assert train(tmp_path / "new")[1] != pytest.approx(losses(old)[1], rel=1e-2)
    assert "keeps the settings" not in rank.said
    first, second = api.compare(old, tmp_path / "asked", tmp_path / "new")
    assert (first["count"], first["differs"], second["count"]) == (2, RELEASE_1, 1)
    assert set(first["departures"]) - set(second["departures"]) == set(RELEASE_1)
    with pytest.raises(TaxoscopeError, match=r"cannot resume with a change of model\.zero_init_last"):
        train(tmp_path / "new", RELEASE_1)


def test_a_run_resumes_with_its_own_settings_whatever_its_recipe_now_says(old, rank, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("extends: cifar100_tida\ntrain: {lr: 0.2}\n")
    rank(taxoscope.train, recipe, old / ".shards", run := tmp_path / "run", overrides=TYPED)
    before, settings = losses(run), (run / "config.json").read_text()
    shutil.rmtree(run / "checkpoints/step-4")
    (run / "results.json").unlink()
    recipe.write_text("extends: cifar100_tida\ntrain: {lr: 0.3}\n")
    rank(taxoscope.train, recipe, old / ".shards", run)
    assert losses(run) == before and (run / "config.json").read_text() == settings and "train.lr=0.2" in rank.said
