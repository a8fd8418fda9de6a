"""What any release has stored still opens, whole. `store.py` made the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import losses, table
from packed import samples
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards
from taxoscope.discovery.findings import Findings
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path)
    return tmp_path


def test_shards_hold_their_images_labels_and_tree(stored):
    shards = Shards(str(stored / "tida/.shards"))
    shards.verify()
    assert len(shards.manifest.taxonomy) == 6 and len(shards.index) == 32
    for path, content, label in zip(shards.paths(), shards.read(np.arange(32)), shards.index["label"], strict=True):
        assert content == (stored / "labelled" / path).read_bytes() and shards.manifest.classes[label] in path
    for path, (_, pixels) in samples(taxoscope.pack(stored / "tida/.shards", stored / "again")).items():
        assert (pixels == np.asarray(Image.open(stored / "labelled" / path))).all()


@pytest.mark.parametrize("run", ["tida", "taxogcd", "discover"])
def test_a_run_predicts_and_scores_as_it_did(stored, run):
    rows, before = taxoscope.load(stored / run).predict(stored / "photos"), table(stored / f"{run}.csv")
    assert [[row[key] for key in ("path", "category", "parent")] for row in rows] == [
        [row[key] for key in ("path", "category", "parent")] for row in before
    ]
    assert [row["confidence"] for row in rows] == pytest.approx([float(row["confidence"]) for row in before], abs=0.02)
    scores, results = taxoscope.evaluate(stored / run), json.loads((stored / run / "results.json").read_text())
    compared = "estimate" if run == "discover" else "all"  # test_corrected.py has rounds with scores.
    assert scores[compared] == results[compared] is not None
    assert api.compare(stored / run)[0]["count"] == 1


@pytest.mark.parametrize("stored", [Path(__file__).with_name("format-2.tar.xz")], indirect=True)
def test_what_format_2_added_opens(stored):
    test_a_run_predicts_and_scores_as_it_did(stored, "self_training")
    assert len(taxoscope.load(stored / "discover/rounds/1").predict(stored / "photos")) == 30
    page = ReviewSession(DiscoveryRun(stored / "reviewed"), None)
    assert page.current.parent("ibis") == "waders" and list(page.current.rejected.values()) == [["heron"]]
    assert page.current.labelled.sum() == 6 and page.current.sizes[page.current.numbers["ibis"]] == 10 + 1
    for _ in range(3):
        page.act(page.stamp, lambda current, _: actions.undo(current, current.said.done[-1]))
    assert page.current.pending == 0 and "ibis" not in page.current.names


def test_a_checkpoint_resumes(stored, rank):
    run, before = stored / "tida", losses(stored / "tida")
    shutil.rmtree(run / "checkpoints/step-4")
    (run / "results.json").unlink()
    rank(taxoscope.train, run / "config.json", run / ".shards", run, overrides={"train.precision": "fp32"})
    assert "Resuming after step 2" in rank.said and losses(run) == pytest.approx(before, rel=0.01)


def test_a_new_round_keeps_the_ids_of_a_stored_one(stored, rank):
    settings = {"model.backbone": str(stored / "vit"), "model.image_size": 32, "train.steps": 2}
    rank(taxoscope.discover, stored / "photos", stored / "discover", overrides=settings)
    now, before = (table(stored / "discover" / place / "assignments.csv") for place in ("", "rounds/1"))
    assert [row["category"] for row in now] == [row["category"] for row in before]
    assert "novel-001" in {row["category"] for row in now}


@pytest.mark.parametrize("name", [".shards/manifest.json", "run.json", "model.safetensors"])
def test_a_newer_format_is_refused_by_name(stored, name):
    file = stored / "tida" / name
    if file.suffix == ".json":
        file.write_text(json.dumps({"format": 99}))
    else:
        with safe_open(file, "np") as model:
            description = json.loads(model.metadata()["taxoscope"])
        save_file(
            {k: v.copy() for k, v in load_file(file).items()},
            file,
            {"taxoscope": json.dumps(description | {"format": 99})},
        )
    with pytest.raises(TaxoscopeError, match=f"{name} has format 99"):
        taxoscope.evaluate(stored / "tida")


@pytest.mark.parametrize("stored", [Path(__file__).with_name("format-1.tar.xz")], indirect=True)
def test_the_findings_of_format_1_give_the_head_that_its_model_has(stored):
    head, model = (
        Findings.load(DiscoveryRun(stored / "discover")).head,
        load_file(stored / "discover/model.safetensors"),
    )
    assert head.reach == model["reach"] > 0
