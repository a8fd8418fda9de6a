"""A round does and stores only what has changed, and earlier rounds stay usable."""

import json
import shutil
import signal
import sys

import numpy as np
import pytest
import timm
import torch
from helpers import TRAINED, command, photo, small_discovery, table, unsorted_photos
from stand_in import edit

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards, pool
from taxoscope.data.shards.derived import derived
from taxoscope.discovery import clustering, sharing
from taxoscope.errors import Stopped
from taxoscope.launcher import api


@pytest.fixture
def alone(vit_folder, tmp_path):
    """A round in this very process, as a user's call makes it."""
    unsorted_photos(tmp_path / "photos", labelled=4, unlabelled=6)

    def call(**settings):
        first = {} if (tmp_path / "run").exists() else small_discovery(vit_folder)
        taxoscope.discover(tmp_path / "photos", tmp_path / "run", overrides=first | settings)
        return {row["path"]: row | {"id": ""} for row in table(tmp_path / "run/assignments.csv")}

    return call


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_a_round_of_new_labels_decodes_nothing_and_imports_no_network(alone, tmp_path, vit_folder):
    state, run = torch.get_rng_state(), tmp_path / "run"
    alone()
    assert torch.equal(state, torch.get_rng_state()) and not (run / "checkpoints").exists()
    before = size(run)
    edit(run / "assignments.csv", {"unlabelled/3-0.png": "stork"})
    script = """
import sys, taxoscope, PIL.Image
del PIL.Image.open
taxoscope.discover("photos", "run")
print(sorted({"timm", "torchvision", "deepspeed", "sklearn", "mlflow", "accelerate"} & set(sys.modules)))
"""
    done = command("-c", script, prefix=[sys.executable], cwd=tmp_path)
    assert done.stdout == "[]\n" and "Warning" not in done.stderr
    assert size(run) - before < (vit_folder / "model.safetensors").stat().st_size / 2
    copy = shutil.copy(run / "model.safetensors", tmp_path)
    assert taxoscope.load(copy).predict(photo(tmp_path / "new.png", 99, 3))[0]["category"] == "stork"


def test_earlier_rounds_answer_as_they_did_after_every_kind_of_change(alone, tmp_path):
    run, probes = tmp_path / "run", [photo(tmp_path / f"probes/{tint}.png", 77, tint) for tint in range(5)]
    with torch.random.fork_rng():
        timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "other", safe_serialization=True)
    answers = []
    for number, settings in enumerate(({}, {}, {"model.backbone": str(tmp_path / "other")}, {})):
        (tmp_path / f"photos/unlabelled/4-{number}.png").unlink()
        photo(tmp_path / f"photos/{number}.png", 90 + number, tint=1)
        assert alone(**settings)[f"{number}.png"]["category"] == "egret"
        answers.append(taxoscope.load(run).predict(probes))
    shutil.rmtree(tmp_path / "photos"), shutil.rmtree(run / "rounds/2")
    moved = run.rename(tmp_path / "moved")
    for number in (1, 3):
        past = moved / f"rounds/{number}"
        assert size(past) < (moved / "model.safetensors").stat().st_size / 2
        assert taxoscope.load(past).predict(probes) == answers[number - 1]
        assert taxoscope.evaluate(past) == json.loads((past / "results.json").read_text())
    assert "round 3" in api.report(moved / "rounds/3").read_text()
    with pytest.raises(TaxoscopeError, match="earlier round's model"):
        taxoscope.load(shutil.copy(moved / "rounds/1/model.safetensors", tmp_path))


def test_a_trained_round_is_lightened_too_but_nothing_that_a_user_changed(discover, tmp_path, monkeypatch):
    unsorted_photos(tmp_path / "photos", labelled=4, unlabelled=6)
    discover(settings=TRAINED)
    run, whole = tmp_path / "run", (tmp_path / "run/model.safetensors").read_bytes()
    monkeypatch.setattr(sharing, "LARGEST_REPORT", 0)
    taxoscope.discover(tmp_path / "photos", run, overrides={"train.steps": 0})
    assert size(run / "rounds/1") < len(whole) / 2 and not (run / "rounds/1/report.html").exists()

    changed = (run / "model.safetensors").read_bytes().replace(b"egret", b"Egret", 1)
    (run / "model.safetensors").write_bytes(changed), (run / "report.html").write_text("my notes")
    taxoscope.discover(tmp_path / "photos", run, overrides={"seed": 1})
    assert (run / "rounds/2/model.safetensors").read_bytes() == changed
    assert (run / "rounds/2/report.html").read_text() == "my notes"


def test_damaged_shared_files_are_made_again_and_a_changed_photo_is_noticed(alone, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SETTLED_SECONDS", -1)
    first, run = alone(), tmp_path / "run"
    for file in (*run.glob(".shared/*.tar"), *run.glob(".shared/*.safetensors")):
        content = bytearray(file.read_bytes())
        content[-5000] ^= 1
        file.write_bytes(content)
    assert alone(**{"train.lr": 1}) == first
    assert api.report(run / "rounds/1").exists()
    photo(tmp_path / "photos/unlabelled/0-9.png", 99, tint=2)
    assert alone()["unlabelled/0-9.png"]["category"] == "crane" != first["unlabelled/0-9.png"]["category"]


def test_a_signal_stops_it_and_the_clustering_is_kept(alone, monkeypatch, capsys):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return cluster(*arguments)

    cluster = clustering.cluster
    monkeypatch.setattr(clustering, "cluster", interrupted)
    with pytest.raises(Stopped):
        alone()
    assert "Clustering" in capsys.readouterr().err
    assert len(alone()) == 50 and "Clustering" not in capsys.readouterr().err


def test_what_is_derived_from_an_image_is_made_once(tmp_path, monkeypatch):
    def make(stored):
        made.append(stored)
        return stored[-20:]

    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    unsorted_photos(tmp_path / "photos", labelled=1, unlabelled=1)
    shards, made = Shards(str(taxoscope.pack(tmp_path / "photos", tmp_path / "shards"))), []
    for ids, total in (([3, 1, 3], 2), ([1, 2, 3], 3), ([], 3)):
        ids = np.array(ids, np.int64)
        assert derived(shards, ids, "ends", make) == [image[-20:] for image in shards.read(ids)] and len(made) == total
    for file in tmp_path.glob("cache/store/ends/*"):
        file.write_bytes(file.read_bytes().replace(b"IEND", b"oops"))
    assert derived(shards, np.array([2]), "ends", make) == [shards.read(np.array([2]))[0][-20:]]
