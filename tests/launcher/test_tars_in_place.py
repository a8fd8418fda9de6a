"""Training and scoring straight on other people's tars."""

import json
import os
import shutil

import pytest
from foreign import serving_ranges, timm_tars
from helpers import BIN, command, losses, train_arguments

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.launcher import api

SETTINGS = {"train.steps": 4, "checkpoint.every": 2, "split.known_classes": 11, "split.label_fraction": 0.5}
SETTINGS |= {"classes": 12}
TORCHRUN = [
    BIN / "torchrun",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    2,
    "-m",
    "--",
    "taxoscope",
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_place")
    timm_tars(folder / "tars")
    before = {path: path.stat().st_mtime_ns for path in (folder / "tars", *(folder / "tars").iterdir())}
    command(*train_arguments("tars/*.tar", "run", SETTINGS), cwd=folder)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    return folder


def test_a_run_on_tars_stores_only_an_index_and_is_scored_again(trained, tmp_path):
    run = trained / "run"
    assert not list(run.rglob("*.tar")) and sum(f.stat().st_size for f in (run / ".tar-index").iterdir()) < 20_000
    assert json.loads((run / "run.json").read_text())["split"]["known"] == [str(number) for number in range(11)]
    results = json.loads((run / "results.json").read_text())
    assert (results["images"], results["scored_on"]) == (24, "test images")
    copy = shutil.copytree(trained / "tars", tmp_path / "copy", copy_function=shutil.copy)
    for data in (None, copy):
        assert taxoscope.evaluate(run, data).items() >= {k: results[k] for k in ("all", "split_hash")}.items()
    assert taxoscope.evaluate(run, copy / "set-validation-00.tar")["images"] == 24
    assert api.report(run).stat().st_size


def test_a_resume_takes_copied_tars_and_names_a_changed_one(trained, tmp_path):
    copy = shutil.copytree(trained / "tars", tmp_path / "copy", copy_function=shutil.copy)
    assert "already finished" in command(*train_arguments(copy, trained / "run", SETTINGS)).stderr
    (tar := copy / "set-train-0003.tar").write_bytes(
        tar.read_bytes().replace(b"\0" + b"3" + b"\0" * 511, b"\0" + b"4" + b"\0" * 511)
    )
    with pytest.raises(TaxoscopeError, match=r"set-train-0003\.tar has changed.*new --run folder"):
        taxoscope.train("digits_tida", copy, trained / "run", overrides=SETTINGS)
    with pytest.raises(TaxoscopeError, match="began without --label-key"):
        taxoscope.train("digits_tida", copy, trained / "run", overrides=SETTINGS, label_key="parity")


def test_a_launchers_ranks_index_remote_tars_once_and_keep_no_secret(trained, tmp_path):
    with serving_ranges(trained / "tars") as served:
        url = f"{served.url}/set-{{train-{{0000..0011}},validation-00}}.tar?token=secret"
        done = command(*train_arguments(url, tmp_path, SETTINGS), prefix=TORCHRUN, env={"TAXOSCOPE_WORKERS": "1"})
    sizes = sorted(path.stat().st_size for path in (trained / "tars").glob("*.tar"))
    assert sorted(size for _, size in served.sent if size in sizes) == sizes
    assert losses(tmp_path) == pytest.approx(losses(trained / "run"), rel=1e-4) and len(losses(tmp_path)) == 4
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"secret" not in stored and "secret" not in done.stdout + done.stderr


def test_seeds_share_an_index_and_a_dry_run_stores_none(trained, tmp_path):
    settings = SETTINGS | {"train.steps": 1, "classes": 2, "split.known_classes": 1}
    arguments = [*train_arguments(trained / "tars", tmp_path / "runs", settings), "--label-key", "parity"]
    assert "1 classes: 'even'" in command(*arguments, "--dry-run").stdout and not (tmp_path / "runs").exists()
    assert command(*arguments, "--seeds", "0,1").stderr.count("Indexed 96 training") == 1
    assert sorted(os.listdir(tmp_path / "runs")) == [".tar-index", "seed-0", "seed-1"]
    assert taxoscope.evaluate(tmp_path / "runs/seed-1", trained / "tars/set-validation-00.tar")["images"] == 24
