"""A damaged file is named or made again, and never gives a wrong answer or a traceback."""

import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
from helpers import SHORT, photo_folder, unsorted_photos

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import writing
from taxoscope.inference.stored import load_model, save_model
from taxoscope.launcher import api
from taxoscope.trainer import recipes
from taxoscope.trainer.job import prepare


@pytest.fixture
def run(one_rank, tmp_path):
    return shutil.copytree(one_rank, tmp_path / "run")


def test_a_flipped_bit_anywhere_in_the_model_is_found(run):
    sound = (file := run / "model.safetensors").read_bytes()
    places = [sound.index(b'classes\\":10') + 11, sound.index(b"decoded_side") + 15, len(sound) // 2, len(sound) - 1]
    for place in places:
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        with pytest.raises(TaxoscopeError, match="model.safetensors is damaged: it does not match its checksum"):
            taxoscope.load(run)


def test_a_full_disk_leaves_no_half_of_a_model(run, tmp_path):
    model, usual = load_model(run / "model.safetensors"), resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / "full").mkdir()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, usual[1]))
    try:
        with pytest.raises(TaxoscopeError, match="Free some space") as failure:
            save_model(tmp_path / "full/model.safetensors", *model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert failure.value.status == 1 and not list((tmp_path / "full").iterdir())


@pytest.mark.parametrize("damage", [b"", b"{}", b"[1]", b'{"format": 1, "step": "x"}\n', b"\xff\xfe\x00junk\n"])
@pytest.mark.parametrize("name", ["run.json", "config.json", "results.json", "evaluation.npz", "model.safetensors"])
def test_a_damaged_file_in_a_run_is_named(run, name, damage):
    (run / name).write_bytes(damage)
    with pytest.raises(TaxoscopeError, match=name):
        api.compare(run)
        api.report(run)


def test_a_resume_checks_its_settings_without_config_json(run, digits):
    def resume(**changes):
        return prepare(recipes.load("digits_tida", SHORT | changes), str(digits), run, 1)

    (run / "config.json").unlink()
    assert resume().changes() == []
    with pytest.raises(TaxoscopeError, match="change of seed from 0 to 1"):
        resume(seed=1)
    record = json.loads((run / "run.json").read_text())
    del record["settings"]  # as release 1 wrote it
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(TaxoscopeError, match="config.json is missing"):
        resume()


def test_a_run_folder_whose_name_is_not_text_is_refused(run, digits, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    for opening in (lambda: taxoscope.train("digits_tida", digits, odd), lambda: taxoscope.load(run.rename(odd))):
        with pytest.raises(TaxoscopeError, match=r"caf\\xe9.* is not UTF-8"):
            opening()


def test_a_killed_packing_process_is_a_plain_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "standardise", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(TaxoscopeError, match="A packing process was killed") as failure:
        taxoscope.pack(photo_folder(tmp_path / "in", train=1, test=0), tmp_path / "out")
    assert failure.value.status == 1 and [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_damaged_cache_entry_is_made_again(vit_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    unsorted_photos(tmp_path / "photos", novel=0, labelled=1, unlabelled=1)
    expected = taxoscope.embed(tmp_path / "photos", str(vit_folder), 32).features
    (file,) = tmp_path.glob("cache/store/features-*/*")
    file.write_bytes(file.read_bytes()[:-10] + bytes(10))
    assert np.array_equal(taxoscope.embed(tmp_path / "photos", str(vit_folder), 32).features, expected)
