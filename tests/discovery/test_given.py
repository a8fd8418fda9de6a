"""A rerun keeps what it was given until told otherwise."""

import os
from contextlib import chdir

import pytest
import torch
from helpers import picture
from stand_in import discover, make_photos

from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards
from taxoscope.discovery import options as given
from taxoscope.launcher.cli import app
from taxoscope.records.rounds import DiscoveryRun
from taxoscope.records.run import Run
from taxoscope.trainer import recipes


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Runs the command, and returns the labels by path."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("taxoscope.discovery.rounds._try_backbone", lambda *_: None)
    make_photos(tmp_path / "photos")
    return lambda *overrides, **options: discover(tmp_path / "photos", tmp_path / "run", overrides=overrides, **options)


def settings(tmp_path, *keys):
    return [Run(tmp_path / "run").config().flat()[key] for key in keys]


def test_settings_hold_until_each_is_dropped(again, tmp_path, capsys):
    (tmp_path / "photos/bad.jpg").touch()
    again("seed=7", "classes=4", "tracking.uri=http://me:secret@127.0.0.1:9", skip_bad=True)
    capsys.readouterr()
    again()
    assert "Kept from before: --skip-bad seed=7 classes=4. To drop" in capsys.readouterr().err
    assert not (tmp_path / "run/rounds").exists() and "secret" not in (tmp_path / "run/.given.json").read_text()
    for command, expected in ((["seed=default"], [0, 4]), ([], [0, 4]), (["classes=auto"], [0, "auto"])):
        again(*command)
        assert settings(tmp_path, "seed", "classes") == expected
    with pytest.raises(TaxoscopeError, match="Cannot read 1 of"):
        again(skip_bad=False)
    with pytest.raises(TaxoscopeError, match="Unknown key sed"):
        again("sed=default")


def test_fine_tuning_brings_its_steps_and_takes_them_away(again, tmp_path):
    for command, steps in (("train.steps=0", 0), ("method.finetune=true", 300), ("method.finetune=false", 0)):
        again(command)
        assert settings(tmp_path, "train.steps") == [steps]


def test_a_count_that_the_labels_outgrow_is_given_up(again, tmp_path, capsys):
    again("classes=2")
    picture(tmp_path / "photos/ibis/1.jpg", 50)
    with pytest.raises(TaxoscopeError, match="too few for 3"):
        again("classes=2")
    again()
    assert settings(tmp_path, "classes") == ["auto"] and "classes=2 is no longer kept" in capsys.readouterr().err


def test_a_tree_follows_its_file_outlives_it_and_can_be_dropped(again, tmp_path):
    def edges():
        return Shards(str(tmp_path / "run/.photos")).manifest.taxonomy

    (tree := tmp_path / "tree.csv").write_text("parent,child\nbirds,egret\nbirds,heron\n")
    with chdir(tmp_path):
        again(taxonomy=tree.relative_to(tmp_path))
    tree.write_text("parent,child\nwaders,egret\nwaders,heron\n")
    for _ in range(2):
        again()
        assert edges() == [("waders", "egret"), ("waders", "heron")]
        tree.unlink(missing_ok=True)
    assert len(DiscoveryRun(tmp_path / "run").earlier()) == 1
    for options in ({"taxonomy": type(tree)("none")}, {}):
        again(**options)
        assert edges() is None


def test_a_table_follows_its_file_outlives_it_and_gives_way_to_folders_when_told(again, tmp_path):
    def labelled(**options):
        return {path: label for path, label in again(**options).items() if label}

    (own := tmp_path / "own.csv").write_text("path,label\nheron/IMG0.jpg,a\n")
    again(labels=own)
    own.write_text("path,label\nheron/IMG0.jpg,b\n")
    assert labelled() == {"heron/IMG0.jpg": "b"}
    own.unlink()
    (tmp_path / "photos/stork").mkdir()
    (tmp_path / "photos/unlabelled/north/IMG0.jpg").rename(tmp_path / "photos/stork/IMG0.jpg")
    with pytest.raises(TaxoscopeError, match="put into the folders 'stork'"):
        labelled()
    assert labelled(labels=tmp_path / "run/.labels.csv") == {"heron/IMG0.jpg": "b"} == labelled()
    assert labelled(labels=type(own)("none")) == labelled() and labelled()["stork/IMG0.jpg"] == "stork"


def test_the_command_line_can_leave_each_option_alone_or_drop_it(monkeypatch, tmp_path):
    def note(wanted, *_):
        seen.append([str(value) for value in wanted[1:5]])
        raise TaxoscopeError("enough")

    seen, drops = [], ["--labels", "none", "--taxonomy", "none", "--no-skip-bad", "--label-level", "none"]
    monkeypatch.setattr("taxoscope.discovery.rounds.open_round", note)
    for words in ([], drops):
        with pytest.raises(TaxoscopeError, match="enough"):
            app(["discover", "photos", "--run", str(tmp_path / "run"), *words], standalone_mode=False)
    assert seen == [["None"] * 4, ["none", "none", "False", "none"]]


def test_a_run_keeps_its_backbone_and_view_whatever_the_defaults_become(again, tmp_path, monkeypatch):
    def found():
        return settings(tmp_path, "model.backbone", "augment.centre_crop")

    with monkeypatch.context() as patch:
        patch.setattr(given, "best_device", lambda quiet: torch.device("cuda"))
        again()
    assert found() == ["facebook/dinov2-base", (crop := recipes.load("discover").augment.centre_crop)]
    load = recipes.load
    monkeypatch.setattr(recipes, "load", lambda name, *more: load(name, {"augment.centre_crop": 0.5}, *more))
    picture(tmp_path / "photos/new.jpg", 50)
    again()
    assert found() == ["facebook/dinov2-base", crop]
    again("model.backbone=default")
    assert found() == ["facebook/dinov2-small", crop]


def test_columns_and_kept_classes_hold_until_they_are_dropped(again, tmp_path):
    (own := tmp_path / "own.csv").write_text("path,category,other\nheron/IMG0.jpg,unknown,x\negret/IMG0.jpg,b,x\n")
    with pytest.raises(TaxoscopeError, match="give --label-column category"):
        again(labels=own)
    for options in ({"labels": own, "label_column": "category", "keep_classes": ["unknown"]}, {}, {"labels": own}):
        assert {*again(**options).values()} == {"unknown", "b", None}
    assert {*again(keep_classes=["none"]).values()} == {"b", None}
