"""`eval` and `predict` give one process's answers on any number of ranks."""

import json

import pytest
from forked import Launch, forked
from helpers import command, photo, photo_folder, table

import taxoscope
from taxoscope import TaxoscopeError


@pytest.fixture
def photos(tmp_path):
    """They fill three batches. The first rank and the last each meet a broken file, and a copy of the other's photo."""
    for number in range(40):
        photo(tmp_path / f"in/{number:02d}.png", number % 39, number % 39 % 5)
    for name in ("00-broken.png", "39-broken.png"):
        (tmp_path / "in" / name).write_bytes(b"not an image")
    return tmp_path / "in"


def test_predict_on_a_launchers_ranks(discovered, photos, tmp_path):
    taxoscope.load(discovered / "run").write(photos, tmp_path / "one.csv", skip_bad=True)
    arguments = "predict", discovered / "run", photos, "--out", tmp_path / "four.csv"
    with Launch(*arguments, count=2) as launch:
        done = launch.wait()
    assert done.returncode == 2 and "Cannot read 2 of 42 images" in done.stderr
    forked(*arguments, "--skip-bad", count=4)  # One of them has no batch.
    assert (rows := table(tmp_path / "four.csv")) == table(tmp_path / "one.csv")
    assert len(rows) == 40 and rows[39]["duplicate_of"] == "00.png"
    assert [row["path"] for row in table(tmp_path / "four.skipped.csv")] == ["00-broken.png", "39-broken.png"]


def test_nproc_predicts_into_a_pipe_and_scores_as_the_run_did(one_rank, photos, tmp_path):
    taxoscope.load(one_rank).write(photos, tmp_path / "one.csv", skip_bad=True)
    done = command("predict", one_rank, photos, "--out", "/dev/stdout", "--skip-bad", "--nproc", 2)
    assert done.stdout == (tmp_path / "one.csv").read_text()
    assert taxoscope.evaluate(one_rank, nproc=2) == json.loads((one_rank / "results.json").read_text())


def test_adaptation_meets_the_same_batches_on_any_ranks(rank, vit_folder, tmp_path):
    data = taxoscope.pack(photo_folder(tmp_path / "in", train=4, test=9, size=(32, 32)), tmp_path / "data")
    settings = {"model.backbone": str(vit_folder), "model.image_size": 32, "split.known_classes": 2}
    settings |= {"train.steps": 1, "train.batch_size": 8, "tracking.enabled": False, "split.protocol": "taxogcd"}
    settings |= {"method.inner_lr": 30}  # At this rate an answer depends on the rest of its batch.
    rank(taxoscope.train, "cifar100_simgcd", data, run := tmp_path / "run", overrides=settings)
    before, alone = sorted(run.rglob("*")), taxoscope.evaluate(run, adapt=True)
    assert json.loads(forked("eval", run, "--adapt", "--json", count=3).stdout) == alone
    assert alone["nmi"] != taxoscope.evaluate(run)["nmi"] and sorted(run.rglob("*")) == before
    with pytest.raises(TaxoscopeError, match="one after another"):
        taxoscope.evaluate(run, cumulative=True, nproc=2)
