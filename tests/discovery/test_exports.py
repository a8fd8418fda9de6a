"""Exports, read back by the programs that they are for. TAXOSCOPE_TEST_FIFTYONE may name a Python with FiftyOne."""

import errno
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import stand_in
from helpers import ROOT, ancestry, command, picture, table
from PIL import ExifTags, Image

from taxoscope import TaxoscopeError
from taxoscope.data.shards.opening import open_source
from taxoscope.data.sources.camera_traps import read_camera_traps
from taxoscope.discovery.exports import placing
from taxoscope.launcher.api import export
from taxoscope.records.round_files import Inputs, ModelAnswers

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
ODD = '<a> & "b"|c/d\x07é'
TREE = [("birds", "pale"), ("pale", "heron"), ("birds", "novel-001"), ("birds", ODD), ("birds", "absent")]
ANSWERS = {
    "heron/a.jpg": {"category": "heron", "parent": "pale", "confidence": 1.0},
    "unlabelled/one/a.jpg": {"category": "heron", "parent": "pale", "duplicate_of": "heron/a.jpg"},
    "unlabelled/two/a.jpg": {"category": "novel-001", "novel": True, "unfamiliar": True, "confidence": 0.25},
    "unlabelled/dark.png": {"category": "heron", "parent": "pale", "quality": "black"},
    "=odd.png": {"category": ODD},
}


def issue(answers):
    """A round in `run` with these answers, for the photos in `photos`."""
    for seed, path in enumerate(answers):
        if not os.path.exists(f"photos/{path}"):
            picture(Path("photos", path), seed, size=(16, 12))
    stand_in.discover("photos", Path("run"))
    spelled = {path.encode(errors="backslashreplace").decode(): row for path, row in answers.items()}
    inputs, stored = Inputs.load(Path("run/.inputs.json")), ModelAnswers.load(Path("run/.answers.npz"))
    rows = [{"confidence": 0.75, "unfamiliar": False, "quality": ""} | spelled[path] for path in inputs.paths]
    names = list(dict.fromkeys(["heron", *(row["category"] for row in rows)]))
    edges = [*TREE, *(("birds", name) for name in names if name not in {child for _, child in TREE})]
    category = np.array([names.index(row["category"]) for row in rows])
    stored._replace(
        ids=np.array(names),
        names=np.array(names),
        edges=np.array(edges),
        category=category,
        ranked=category[:, None],
        chances=np.ones((len(rows), 1)),
        copy_of=np.array([inputs.paths.index(row["duplicate_of"]) if "duplicate_of" in row else -1 for row in rows]),
        **{key: np.array([row[key] for row in rows]) for key in ("confidence", "unfamiliar", "quality")},
    ).save(Path("run/.answers.npz"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder, hidden=False):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and (hidden or path.name[0] != "."))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def classes_read(folder):
    """The photos in each class, on which torchvision and `discover` must agree."""
    from torchvision.datasets import ImageFolder

    data, paths = ImageFolder(folder), {content: path for path, content in files("photos").items()}
    theirs = {paths[Path(file).read_bytes()]: data.classes[label] for file, label in data.samples}
    Path("scratch").mkdir(exist_ok=True)
    with open_source(folder, Path("scratch"), "discover", None) as source:
        names = [*source.names, None]
        assert {paths[source.item(n).read()]: names[label] for n, label in enumerate(source.labels)} == theirs
    assert len(theirs) == len(data)
    return theirs


def exiftool(*arguments):
    found = json.loads(command("-json", "-r", "-struct", *arguments, prefix=["exiftool"]).stdout)
    return {row.pop("SourceFile"): row for row in found}


@pytest.mark.parametrize("copy", [False, True])
def test_folders_hold_every_photo(copy):
    issue(ANSWERS)
    before = files("photos")
    export("run", "out", format="Folders", copy=copy)
    odd = '<a> & "b"|c_d_é'
    assert classes_read("out") == {path: row["category"].replace(ODD, odd) for path, row in ANSWERS.items()}
    assert {"heron/heron_a.jpg", "heron/unlabelled_one_a.jpg", "heron/junk/dark.png"} < files("out").keys()
    assert {Path("out", name).is_symlink() for name in files("out")} == {not copy} and files("photos") == before


def test_any_category_is_one_class_inside_the_folder(capsys):
    names = ["../x", "a/b", "a_b", "/x", "..", ".hidden", "unlabelled", "To Sort", "train", "test", "Heron", "heron"]
    names += ["@eaDir", "é" * 200, "é" * 201]
    issue({f"{n}.png": {"category": name} for n, name in enumerate(names)})
    export("run", "deep/out", format="folders")
    found = classes_read("deep/out")
    assert len({name.casefold() for name in found.values()}) == len(names) and os.listdir("deep") == ["out"]
    assert (found["1.png"], found["2.png"], found["9.png"]) == ("a_b-2", "a_b", "test")
    assert re.search(r"'\.\./x'.* do not suit a folder.*'_\._x'", capsys.readouterr().err)


def test_photos_with_awkward_names_arrive(capsys):
    paths = [
        "e\u0301.png",
        "é.png",
        "A.png",
        "a.png",
        " b.png",
        "c\r.png",
        os.fsdecode(b"\xff.png"),
        "x" * 251 + ".png",
    ]
    paths += [f"unlabelled/{paths[-1]}"]
    issue({path: {"category": "train" if n % 2 else "heron"} for n, path in enumerate(paths)})
    export("run", "out", format="folders")
    assert classes_read("out") == {path: "train" if n % 2 else "heron" for n, path in enumerate(paths)}
    export("run", "side", format="xmp")
    assert files("side").keys() == {f"{path}.xmp" for path in paths[:-2]}
    assert "2 photos' names leave no room" in capsys.readouterr().err


@pytest.mark.parametrize("copy", [False, True])
def test_a_new_round_replaces_only_what_is_ours(copy, capsys):
    issue(ANSWERS)
    export("run", "out", format="folders", copy=copy)
    Path("out/stork").mkdir()
    Path("out/heron/unlabelled_one_a.jpg").rename("out/stork/mine.jpg")
    (edited := Path("out/heron/heron_a.jpg")).unlink()
    edited.write_text("edited")
    issue(ANSWERS | {"unlabelled/two/a.jpg": {"category": "ibis"}, "new.png": {"category": "ibis"}})
    export("run", "out", format="folders", copy=copy)
    assert sorted(name for name in files("out") if "odd" not in name) == [
        *("heron/heron_a.jpg", "heron/junk/dark.png", "ibis/new.png", "ibis/unlabelled_two_a.jpg", "stork/mine.jpg")
    ]
    assert edited.read_text() == "edited" and not Path("out/novel-001").exists()
    assert re.search(r"edited.*heron_a.jpg.*\n.*moved.*unlabelled_one_a.jpg", capsys.readouterr().err)


def test_lost_photos_are_named_and_their_copies_kept(capsys):
    issue(ANSWERS)
    export("run", "out", format="folders", copy=True)
    copies = files("out")
    Path("photos").rename("moved")
    with pytest.raises(TaxoscopeError, match="--photos"):
        export("run", "out", format="folders")
    Path("moved/unlabelled/dark.png").unlink()
    picture(Path("moved/=odd.png"), 99)
    export("run", "out", format="folders", photos="moved")
    assert re.search(r"missing.*'unlabelled/dark.png'.*\n.*changed.*'=odd.png'", capsys.readouterr().err)
    assert {name: files("out")[name] for name in copies} == copies
    export("run", "fresh", format="folders", photos="moved")
    assert len(files("fresh")) == 3

    Path("moved").rename("photos")
    issue(ANSWERS)
    export("run", "out", format="folders", copy=True)
    assert set(files("out").values()) == {*copies.values(), *files("photos").values()} and len(files("out")) == 6


def test_an_export_that_was_cut_short_is_completed(monkeypatch, capsys):
    issue(ANSWERS)
    link = Path.symlink_to

    def refusing(path, target):
        if target.name == "dark.png":
            raise OSError(errno.EPERM, "no links")
        link(path, target)

    monkeypatch.setattr(Path, "symlink_to", refusing)
    with pytest.raises(TaxoscopeError, match="Add --copy"):
        export("run", "out", format="folders")
    assert files("out")
    export("run", "out", format="folders", copy=True)
    assert [Path("out", name).is_symlink() for name in files("out")] == [False] * 5
    assert "edited" not in capsys.readouterr().err


def test_bad_input_changes_nothing():
    issue(ANSWERS)
    export("run", "linked", format="folders")
    export("run", "run/sorted", format="folders")
    shutil.rmtree("linked/heron")
    Path("linked/heron").symlink_to("../photos/heron")
    picture(Path("theirs/a.png"), 0)
    before = files(".", hidden=True)
    for out, options, message in [
        ("out", {"format": "yolo"}, "Give onnx, folders"),
        ("out", {"copy": True}, "--copy needs"),
        ("out", {"photos": "photos"}, "leave out --photos"),
        ("photos/sorted", {"format": "folders"}, "in the photos' folder"),
        ("photos", {"format": "fiftyone"}, "in the photos' folder"),
        (".", {"format": "folders"}, "holds the run's photos"),
        ("run", {"format": "xmp"}, "belongs to the run"),
        ("run/rounds/1", {"format": "folders"}, "belongs to the run"),
        ("theirs", {"format": "folders"}, "has other files"),
        ("theirs", {"format": "coco"}, "writes a file"),
        ("theirs/a.png", {"format": "xmp"}, "not a folder"),
        ("theirs/a.png", {"format": "coco"}, "left alone"),
        ("run/sorted", {"format": "fiftyone"}, "holds an export with --format folders"),
        ("linked", {"format": "folders"}, "is a link"),
    ]:
        with pytest.raises(TaxoscopeError, match=message):
            export("run", out, **options)
    assert files(".", hidden=True) == before and not Path("out").exists()


def test_a_ledger_reaches_nothing_outside_its_folder():
    issue(ANSWERS)
    export("run", "out", format="xmp")
    Path("out/=odd.png.xmp").rename("kept.xmp")
    (ledger := Path("out", placing.LEDGER)).write_text(ledger.read_text().replace("=odd.png.xmp", "../kept.xmp"))
    export("run", "out", format="xmp")
    assert Path("kept.xmp").exists()


@needs_exiftool
def test_exiftool_reads_sidecars_and_existing_ones_stay(capsys):
    issue(ANSWERS)
    Path("photos/heron/a.CR2").write_text("raw")
    Path("photos/unlabelled/one/a.jpg.xmp").write_text("theirs")
    Path("run/taxonomy.csv").write_text("parent,child\nwrong,heron\n")
    before = files("photos")
    export("run", "photos", format="XMP")
    assert before.items() < files("photos").items() and "'unlabelled/one/a.jpg.xmp'" in capsys.readouterr().err
    found = exiftool("-ext", "xmp", "-XMP:all", "-validate", "photos")
    del found["photos/unlabelled/one/a.jpg.xmp"]
    assert len(found) == 5 and {row["Validate"] for row in found.values()} == {"OK"}
    assert found["photos/heron/a.xmp"] == found["photos/heron/a.jpg.xmp"]
    assert found["photos/unlabelled/dark.png.xmp"]["TagsList"] == [
        "Taxoscope/birds/pale/heron",
        "Taxoscope flags/black",
    ]
    new, odd = found["photos/unlabelled/two/a.jpg.xmp"], found["photos/=odd.png.xmp"]
    assert (new["Subject"], new["Confidence"]) == (["birds", "novel-001", "novel", "unfamiliar"], 0.25)
    assert odd["HierarchicalSubject"] == ['Taxoscope|birds|<a> & "b"¦c/d é']
    assert odd["TagsList"] == ['Taxoscope/birds/<a> & "b"|c\N{DIVISION SLASH}d é']

    (edited := Path("photos/heron/a.jpg.xmp")).write_text("edited")
    issue({path: {"category": "ibis"} for path in ANSWERS})
    export("run", "photos", format="xmp")
    assert edited.read_text() == "edited" and "birds|ibis" in Path("photos/=odd.png.xmp").read_text()


@needs_exiftool
def test_the_manuals_commands_add_to_a_users_keywords(capsys):
    issue({"heron/a.jpg": ANSWERS["heron/a.jpg"], "b.jpg": {"category": "ibis"}})
    embed, merge = map(shlex.split, re.findall(r"^exiftool (.*)", (ROOT / "docs/export.md").read_text(), re.MULTILINE))
    command("-HierarchicalSubject=mine", "photos/heron/a.jpg", "photos/heron/a.jpg.xmp", prefix=["exiftool"])
    export("run", "keywords", format="xmp")
    command(*merge, prefix=["exiftool"], cwd="photos")
    export("run", "photos", format="xmp")
    command(*embed, prefix=["exiftool"])
    found = {path: set(row.get("HierarchicalSubject", ())) for path, row in exiftool("photos").items()}
    assert found["photos/heron/a.jpg.xmp"] == found["photos/heron/a.jpg"] == {"mine", "Taxoscope|birds|pale|heron"}
    assert found["photos/b.jpg"] == {"Taxoscope|birds|ibis"} and "have changed" not in capsys.readouterr().err


CHECK_COCO = """
from megadetector.data_management.integrity_check_json_db import IntegrityCheckOptions, integrity_check_json_db
options = IntegrityCheckOptions()
options.baseDir, options.bCheckImageSizes, options.bFindUnusedImages, options.requireInfo = "photos", True, True, True
errors = integrity_check_json_db("coco.json", options)[2]
assert not any(errors.values()), errors
"""


def test_coco_passes_the_formats_own_checker():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:31 08:25:38"
    Path("photos").mkdir()
    Image.new("RGB", (16, 12)).save("photos/turned.jpg", exif=exif)
    issue(answers := ANSWERS | {"turned.jpg": {"category": "empty"}})
    for _ in range(2):
        content = json.loads(export("run", "coco.json", format="coco").read_text())
    images, notes = ({row["id"]: row for row in content[part]} for part in ("images", "annotations"))
    assert [images["turned.jpg"][key] for key in ("width", "height", "datetime")] == [12, 16, "2024-05-31 08:25:38"]
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert names[0] == "empty"
    assert {row.paths[0]: row.label for row in read_camera_traps(Path("coco.json"))}["=odd.png"] == ODD
    for path, row in answers.items():
        assert (notes[path] | {"category": names[notes[path]["category_id"]], "parent": "pale"}).items() >= row.items()

    notes["turned.jpg"]["category_id"] = 1
    Path("edited.json").write_text(json.dumps(content))
    with pytest.raises(TaxoscopeError, match="left alone"):
        export("run", "edited.json", format="coco")
    if not importlib.util.find_spec("megadetector"):
        pytest.skip("needs megadetector-utils")
    command("-c", CHECK_COCO, prefix=[sys.executable])  # apart, since importing it changes Pillow's settings


LOAD_FIFTYONE = """
import json, fiftyone as fo
dataset = fo.Dataset.from_dir(dataset_dir="moved", dataset_type=fo.types.FiftyOneDataset)
dataset.compute_metadata(num_workers=1, skip_failures=False)
assert dataset.match(fo.ViewField("category.confidence") < 0.5).values("unfamiliar") == [True]
assert len(dataset.match_tags("black")) == 1 and dataset.distinct("metadata.width") == [16]
print(json.dumps([sample.to_dict() for sample in dataset]))
dataset.delete()
"""


@pytest.mark.parametrize("copy", [False, True])
def test_fiftyone_has_confidence_and_flags(copy):
    issue(ANSWERS | {os.fsdecode(b"\xff.png"): {"category": "heron"}})
    export("run", "out", format="fiftyone", copy=copy).rename("moved")
    samples = json.loads(Path("moved/samples.json").read_text())["samples"]
    fields = {field["name"] for field in json.loads(Path("moved/metadata.json").read_text())["sample_fields"]}
    assert all(sample.keys() - fields == {"_media_type", "_rand"} for sample in samples)
    assert sum(sample["filepath"].startswith("data/") for sample in samples) == (6 if copy else 1)
    if python := os.environ.get("TAXOSCOPE_TEST_FIFTYONE"):
        loaded = command("-c", LOAD_FIFTYONE, prefix=[python], env={"FIFTYONE_DO_NOT_TRACK": "true"})
        samples = json.loads(loaded.stdout.splitlines()[-1])
    found = {sample["path"]: sample for sample in samples}
    for path, row in ANSWERS.items():
        label = found[path]["category"]
        assert (found[path] | {"category": label["label"], "confidence": label["confidence"]}).items() >= row.items()
        assert label["_cls"] == "Classification" and found[path]["lineage"] == ancestry(TREE, row["category"])
        assert Path("moved", found[path]["filepath"]).read_bytes() == Path("photos", path).read_bytes()
    assert found["unlabelled/two/a.jpg"]["tags"] == ["novel", "unfamiliar"] and len(found) == 6


def test_the_command_exports_a_run_of_release_1_without_torch():
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as tar:
        tar.extractall(".")
    words = ["export", "discover", "out", "--format", "FOLDERS", "--copy", "--photos", "photos"]
    said = command(*words, prefix=[sys.executable, "-X", "importtime", "-m", "taxoscope"]).stderr
    assert not re.search(r"\| +torch$", said, re.MULTILINE)
    assert classes_read("out") == {row["path"]: row["category"] for row in table(Path("discover/assignments.csv"))}
    with pytest.raises(TaxoscopeError, match="is a run of `train`"):
        export("tida", "other", format="coco")


def test_an_earlier_round_has_its_own_tree():
    issue(ANSWERS)
    issue(ANSWERS | {"new.png": {"category": "ibis"}})
    stored = ModelAnswers.load(file := Path("run/rounds/1/.answers.npz"))
    edges = [("root", "group-1"), *(("group-1", name) for name in stored.names)]
    stored._replace(edges=np.array(edges)).save(file)
    export("run/rounds/1", "out", format="xmp")
    assert len(files("out")) == 5 and ">Taxoscope|group-1|heron<" in Path("out/heron/a.jpg.xmp").read_text()
