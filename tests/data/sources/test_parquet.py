"""Hugging Face's Parquet image sets, and packing files that can only be read through."""

import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from foreign import contents, encoded, serving_ranges

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.lists import LISTS
from taxoscope.data.shards import Shards, writing


def write_parquet(path, seeds, names, size=(12, 10), **columns):
    """`names` has the names of the numbers in each column that is a `ClassLabel`."""
    images = [{"bytes": seed if isinstance(seed, bytes) else encoded(seed, size=size), "path": None} for seed in seeds]
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    features = {column: {"names": own, "_type": "ClassLabel"} for column, own in names.items()}
    notes = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}, **features}}})}
    path.parent.mkdir(exist_ok=True)
    table = pyarrow.table({"image": pyarrow.array(images, kind), **columns}, metadata=notes)
    pyarrow.parquet.write_table(table, path, row_group_size=50)
    return path


def packed(source, out, **options):
    return Shards(str(taxoscope.pack(source, out, **options)))


@pytest.mark.parametrize("remote", [False, True])
def test_classes_keep_their_names_and_order(tmp_path, monkeypatch, remote):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {"label": ["zebra", "ant"]}
    write_parquet(tmp_path / "data/train-0.parquet", range(3), names, label=[1, 0, -1])
    write_parquet(tmp_path / "data/test-0.parquet", [3], names, label=[1])
    with serving_ranges(tmp_path / "data") as served:
        shards = packed(f"{served.url}/{{train,test}}-0.parquet" if remote else tmp_path, tmp_path / "out")
    assert shards.manifest.classes == ["zebra", "ant"] and shards.manifest.counts == {"train": 3, "test": 1}
    assert contents(shards) == {
        "train-0/000000": ("ant", encoded(0)),
        "train-0/000001": ("zebra", encoded(1)),
        "train-0/000002": (None, encoded(2)),
        "test-0/000000": ("ant", encoded(3)),
    }


def test_a_label_key_chooses_among_columns(tmp_path):
    file = write_parquet(tmp_path / "x.parquet", range(2), {"a": ["p", "q"], "b": ["r", "s"]}, a=[0, 1], b=[1, 1])
    with pytest.raises(TaxoscopeError, match="several columns of labels.*--label-key"):
        packed(file, tmp_path / "out")
    assert packed(file, tmp_path / "out", label_key="b").manifest.classes == ["s"]


def test_bad_rows_and_files_are_named(tmp_path):
    file = write_parquet(tmp_path / "x.parquet", [0, b"<html>", 2], {"label": ["p"]}, label=[0, 0, 7])
    with pytest.raises(TaxoscopeError, match="x/000002: its label is 7"):
        packed(file, tmp_path / "out")
    assert list(packed(file, tmp_path / "out", skip_bad=True).manifest.skipped) == ["x/000001", "x/000002"]
    with pytest.raises(TaxoscopeError, match="is Parquet, and only tars"):
        packed(file, tmp_path / "index", in_place=True)
    os.truncate(file, 500)
    with pytest.raises(TaxoscopeError, match="Cannot read .*x.parquet"):
        packed(file, tmp_path / "other")


def test_imagenet_100_is_cut_out_of_classes_that_are_named_in_english(tmp_path):
    wanted, every = ((LISTS / f"{name}.txt").read_text().split() for name in ("imagenet100_tida", "imagenet1k"))
    names = ["tench, Tinca tinca", *(f"thing {999 - number}" for number in range(1, 1000))]
    file = write_parquet(tmp_path / "x.parquet", range(1000), {"label": names}, label=range(1000))
    expected = {f"x/{every.index(name):06d}": (name, encoded(every.index(name))) for name in wanted}
    assert contents(packed(file, tmp_path / "out", classes="imagenet100_tida")) == expected
    write_parquet(file, [encoded(0)] * 1000, {"label": names[::-1]}, label=range(1000))
    with pytest.raises(TaxoscopeError, match="classes that have no images"):
        packed(file, tmp_path / "other", classes="imagenet100_tida")


def test_packing_needs_the_room_of_its_output_and_resumes(tmp_path, monkeypatch):
    for part in range(2):
        seeds = range(400 * part, 400 * part + 400)
        write_parquet(tmp_path / f"in/train-{part}.parquet", seeds, {}, (96, 96), label=[part] * 400)
    write, log = writing._Writer._write, tmp_path / "log"

    def watched(writer, number, advance):
        if number == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        outcome = write(writer, number, advance)
        with log.open("a") as file:
            print(number, sum(f.stat().st_size for f in tmp_path.glob(".out.packing/**/*") if f.is_file()), file=file)
        return outcome

    monkeypatch.setattr(writing._Writer, "_write", watched)
    with pytest.raises(TaxoscopeError, match="resumes"):
        packed(tmp_path / "in", tmp_path / "out")
    shards = packed(tmp_path / "in", tmp_path / "out")
    numbers, room = zip(*(map(int, line.split()) for line in log.read_text().splitlines()), strict=True)
    assert numbers == tuple(range(8))
    assert max(room) < 1.15 * sum(file.stat().st_size for file in tmp_path.glob("out/*"))
    assert sorted(contents(shards).values()) == sorted((str(n // 400), encoded(n, size=(96, 96))) for n in range(800))
    assert set(shards.index["label"][:100]) == {0, 1} and not (tmp_path / ".out.packing").exists()
