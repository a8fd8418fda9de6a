"""Other people's tars, read where they lie: on disk, over HTTP and from S3."""

import gzip
import io
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from foreign import contents, encoded, serving_ranges, serving_s3, timm_tars, write_samples
from helpers import BIN, ROOT
from PIL import Image, ImageOps

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.lists import LISTS
from taxoscope.data.loading.order import SampleOrder
from taxoscope.data.shards import Shards
from taxoscope.data.shards.archive import Archive
from taxoscope.data.shards.locating import make_ready
from taxoscope.data.shards.workers import Team
from taxoscope.data.sources import download

ALL = "set-{train-{0000..0011},validation-00}.tar"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSES", (0.01,) * 4)


@pytest.fixture
def truth(tmp_path):
    return timm_tars(tmp_path / "tars")


@pytest.fixture
def opened(tmp_path):
    """Open data as `train` does."""
    return lambda name, key=None, **options: make_ready(str(name), tmp_path / "index", key, **options).open()


@pytest.mark.parametrize("pattern", ["", "*.tar", "**/*.tar", ALL])
def test_a_folder_a_glob_and_a_range_give_the_tars_own_bytes(tmp_path, truth, opened, pattern):
    shards = opened(tmp_path / "tars" / pattern)
    assert contents(shards) == truth and shards.manifest.counts == {"train": 96, "test": 24}
    assert shards.manifest.classes == [str(number) for number in range(12)]
    assert sorted(os.listdir(tmp_path / "index")) == ["index.npy", "manifest.json", "paths.jsonl"]


def img2dataset(folder, seed):
    """Every folder has the same names, and a Parquet table lies beside each tar."""
    notes = [{"caption": "a bird", "species": name, "status": "success", "error_message": None} for name in "ab"]
    members = [{"jpg": encoded(seed + n), "txt": b"a bird", "json": json.dumps(notes[n]).encode()} for n in (0, 1)]
    write_samples(folder / "00000.tar", {f"{n:09d}": members[n] for n in (0, 1)})
    (folder / "00000.parquet").write_bytes(b"PAR1")
    (folder / "00000_stats.json").write_text("{}")


@pytest.mark.parametrize("names", [("train", "val"), ("birds_train", "birds_val"), ("train/test_tube", "val/a")])
def test_img2datasets_folders_are_the_splits_and_a_field_is_the_label(tmp_path, opened, names):
    img2dataset(tmp_path / "test_data" / names[0], 0)
    img2dataset(tmp_path / "test_data" / names[1], 2)
    shards = opened(tmp_path / "test_data", "species")
    assert shards.manifest.counts == {"train": 2, "test": 2} and shards.manifest.classes == ["a", "b"]
    assert shards.read(np.arange(4)) == list(map(encoded, range(4))) and shards.index["label"].tolist() == [0, 1, 0, 1]
    assert opened(tmp_path / "test_data", "txt").manifest.classes == ["a bird"]
    with pytest.raises(TaxoscopeError, match="'kind', and no sample has such a field.*'species'"):
        opened(tmp_path / "test_data", "kind")


def test_linked_folders_are_entered_once(tmp_path, opened):
    img2dataset(tmp_path / "set/train", 0)
    img2dataset(tmp_path / "elsewhere", 2)
    (tmp_path / "set/val").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/train/loop").symlink_to(tmp_path / "set")
    assert opened(tmp_path / "set").manifest.counts == {"train": 2, "test": 2}


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, opened, monkeypatch):
    img2dataset(tmp_path / "set/train", 0)
    img2dataset(closed := tmp_path / "set/val", 2)
    scandir = os.scandir

    def refusing(path):
        if path == str(closed):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(TaxoscopeError, match="set/val: Permission denied"):
        opened(tmp_path / "set")


def test_class_sorted_tars_give_mixed_batches(tmp_path, opened):
    timm_tars(tmp_path / "tars", range(16), each=16, tested=1)
    shards, ids = opened(tmp_path / "tars"), np.arange(256)
    order = SampleOrder(ids, shards.neighbourhoods(ids), 0, "unlabelled").at(ids)
    assert sorted(order) == ids.tolist()
    # Of 16 classes, 32 images drawn at random show 14 on average, and a window of tars would show 4.
    assert min(len(set(batch)) for batch in shards.index["label"][order].reshape(8, 32)) >= 11


def test_odd_images_are_read_as_pack_stores_them(tmp_path, opened):
    (turn := Image.Exif())[0x0112] = 6
    odd = {
        "cmyk": encoded(0, mode="CMYK"),
        "turned": encoded(1, exif=turn),
        "png": encoded(2, "PNG"),
        "clear": encoded(3, "PNG", mode="RGBA"),
        "grey": encoded(4, mode="L"),
        "webp": encoded(5, "WEBP"),
    }
    tar = write_samples(tmp_path / "x.tar", {key: {"JPEG": image, "cls": b"0"} for key, image in odd.items()})
    found = contents(opened(tar))
    assert found == contents(Shards(str(taxoscope.pack(tar, tmp_path / "packed")))) and len(found) == 6
    for key, raw in odd.items():
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(raw))).convert("RGB")
        assert np.array_equal(Image.open(io.BytesIO(found[f"{key}.jpeg"][1])).convert("RGB"), expected), key


def test_bad_samples_are_named_or_recorded(tmp_path, opened):
    samples = {
        "good": {"jpg": encoded(0), "cls": b"0"},
        "cut": {"jpg": encoded(1, size=(64, 64))[:-500], "cls": b"0"},
        "page": {"jpg": b"<html>", "cls": b"1"},
        "notes": {"jpg": encoded(2), "json": b"{"},
    }
    tar = write_samples(tmp_path / "x.tar", samples)
    with pytest.raises(TaxoscopeError, match="3 of 4 images.*pack --in-place --skip-bad") as caught:
        opened(tar)
    assert [line.split(":")[0].strip() for line in str(caught.value).split("\n") if f"(in {tar})" in line] == [
        "cut.jpg",
        "notes.jpg",
        "page.jpg",
    ]
    shards = opened(taxoscope.pack(tar, tmp_path / "out", in_place=True, skip_bad=True))
    assert list(shards.paths()) == ["good.jpg"] and list(shards.manifest.skipped) == [
        "cut.jpg",
        "notes.jpg",
        "page.jpg",
    ]


@pytest.mark.parametrize("how", ["train", "pack"])
def test_indexing_resumes_after_a_kill(tmp_path, truth, opened, monkeypatch, how):
    log, samples = tmp_path / "read", Archive.samples

    def dying_once(archive, *arguments):
        if archive.location.endswith("0007.tar") and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        with log.open("a") as file:
            file.write(archive.location + "\n")
        return samples(archive, *arguments)

    def index():
        if how == "train":
            return opened(tmp_path / "tars", team=Team(workers=1))
        return opened(taxoscope.pack(tmp_path / "tars", tmp_path / "out", in_place=True))

    monkeypatch.setattr(Archive, "samples", dying_once)
    monkeypatch.setattr("taxoscope.data.shards.workers.cores", lambda: 1)
    with pytest.raises(TaxoscopeError, match=r"killed at .*0007\.tar.*resumes") as caught:
        index()
    assert caught.value.status == 1 and not (tmp_path / "out").exists()
    assert contents(index()) == truth
    assert log.read_text().split() == sorted(map(str, (tmp_path / "tars").glob("*.tar")))


def change_image(tar, truth):
    image = truth["n3_2.jpg"][1]
    tar.write_bytes(tar.read_bytes().replace(image, image[:-10] + bytes([image[-10] ^ 1]) + image[-9:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_image, "0003.tar has changed.*images or labels differ"),
        (lambda tar, _: tar.write_bytes(tar.read_bytes() + bytes(512)), "0003.tar has changed.*bytes"),
        (lambda tar, _: tar.unlink(), "Cannot read .*0003.tar"),
    ],
)
def test_a_changed_tar_is_noticed_and_a_touched_one_is_not(tmp_path, truth, opened, change, message):
    out, tar = taxoscope.pack(tmp_path / "tars", tmp_path / "out", in_place=True), tmp_path / "tars/set-train-0003.tar"
    os.utime(tar, (1, 1))
    assert contents(opened(out)) == truth
    change(tar, truth)
    with pytest.raises(TaxoscopeError, match=message):
        opened(out)


def test_a_change_during_a_run_is_noticed_at_the_image(tmp_path, truth, opened):
    shards = opened(tmp_path / "tars")
    change_image(tmp_path / "tars/set-train-0003.tar", truth)
    with pytest.raises(TaxoscopeError, match="0003.tar has changed.*checksum"):
        contents(shards)


def test_only_a_run_that_has_not_begun_indexes_anew(tmp_path, truth, opened):
    opened(tmp_path / "tars")
    (tmp_path / "tars/set-train-0003.tar").unlink()
    with pytest.raises(TaxoscopeError, match="set-train-0003.tar is gone"):
        opened(tmp_path / "tars", fixed=True)
    assert opened(tmp_path / "tars").manifest.counts["train"] == 88


def test_an_index_moves_with_its_tars(tmp_path, opened):
    truth = timm_tars(tmp_path / "old/tars")
    taxoscope.pack(tmp_path / "old/tars", tmp_path / "old/index", in_place=True)
    assert contents(opened(shutil.move(tmp_path / "old", tmp_path / "new") / "index")) == truth


@pytest.mark.parametrize("ranges", [True, False])
def test_http_survives_faults_and_fetches_only_what_is_read(tmp_path, truth, opened, ranges):
    with serving_ranges(tmp_path / "tars") as served:
        served.ranges, served.faults = ranges, ["busy", "cut"]
        shards = opened(f"{served.url}/{ALL}")
        served.sent.clear()
        served.faults = ["busy", "cut", "wrong"]
        assert shards.read(np.array([0])) == [truth["n0_0.jpg"][1]]
        assert not ranges or {size for _, size in served.sent} == {len(truth["n0_0.jpg"][1])}
        assert contents(shards) == truth
    assert b"secret" not in (tmp_path / "index/manifest.json").read_bytes()


def test_s3(tmp_path, truth, opened, monkeypatch):
    with serving_s3(tmp_path / "tars", monkeypatch) as url:
        assert contents(opened(f"{url}/{ALL}")) == truth
        assert contents(opened(taxoscope.pack(f"{url}/{ALL}", tmp_path / "out", in_place=True))) == truth
        assert contents(opened(taxoscope.pack(f"{url}/{ALL}", tmp_path / "copy"))) == truth
        with pytest.raises(TaxoscopeError, match="x-0.tar: NoSuchKey"):
            opened(f"{url}/x-{{0..1}}.tar")
        for listed in (f"{url}/*.tar", url):
            with pytest.raises(TaxoscopeError, match=r"\{000000\.\.000009\}"):
                opened(listed)


def test_what_cannot_be_read_in_place_says_so(tmp_path, truth):
    squeezed = gzip.compress((tmp_path / "tars/set-train-0000.tar").read_bytes())
    for name in ("x.tar.gz", "x.tar"):
        (tmp_path / name).write_bytes(squeezed)
        with pytest.raises(TaxoscopeError, match="is compressed.*without --in-place"):
            taxoscope.pack(tmp_path / name, tmp_path / "out", in_place=True)
    with pytest.raises(TaxoscopeError, match="--max-side"):
        taxoscope.pack(tmp_path / "tars", tmp_path / "out", in_place=True, max_side=8)
    assert not list(tmp_path.glob("*out*"))


def test_the_job_script_cuts_imagenet_100_out_of_numbered_tars(tmp_path):
    wanted, every = ((LISTS / f"{name}.txt").read_text().split() for name in ("imagenet100_tida", "imagenet1k"))
    assert every == sorted(set(every)) and (len(every), every[0], every[207]) == (1000, "n01440764", "n02099601")
    for part in range(2):
        samples = {every[n]: {"jpg": encoded(n), "cls": str(n).encode()} for n in range(part, 1000, 2)}
        write_samples(tmp_path / f"imagenet1k-train-{part:04d}.tar", samples)
    script = ["bash", "slurm/pack_imagenet100.sh", "--in-place", f"{tmp_path}/imagenet1k-train-{{0000..0001}}.tar"]
    path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run([*script, tmp_path / "out"], cwd=ROOT, env=os.environ | path, check=True)
    shards = Shards(str(tmp_path / "out"))
    assert shards.manifest.classes == wanted and not list(tmp_path.glob("out/*.tar"))
    assert contents(shards) == {f"{name}.jpg": (name, encoded(every.index(name))) for name in wanted}
