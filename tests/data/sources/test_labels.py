"""Other tools' tables of labels."""

import io
import json
import tarfile

import pytest
from foreign import encoded, write_samples
from helpers import picture
from packed import labels

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards.opening import open_source
from taxoscope.data.sources.columns import ColumnNames
from taxoscope.data.sources.labels import read_labels
from taxoscope.launcher.cli import app

PATHS = ["train/a1.v2.jpg", "train/b2.JPG", "train/c3.png", "north/b2.jpg"]


@pytest.fixture
def read(tmp_path):
    """Write files, and return the labels of `PATHS` by the first of them."""
    for seed, path in enumerate(PATHS):
        picture(tmp_path / "in" / path, seed)

    def call(files, **names):
        for name, content in files.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        with open_source(str(tmp_path / "in")) as source:
            read_labels(source, tmp_path / next(iter(files)), tmp_path / "in", ColumnNames(**names))
            found = dict(zip(source.paths(), ([*source.names, None][label] for label in source.labels), strict=True))
        return [found[path] for path in PATHS]

    return call


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in/train/metadata.csv", "file_name,label\na1.v2.jpg,pug\nb2.JPG,NA\n"),
        ("in/train/metadata.jsonl", '{"file_name":"a1.v2.jpg","label":"pug"}\n\n{"file_name":"b2.JPG","label":"NA"}'),
        ("kaggle.csv", "id,breed\na1.v2,pug\ntrain/b2,NA\nc3,Unlabeled\n"),
        ("both.csv", "ID;File Name;Class\n1;a1.v2.jpg;pug\n2;train/b2.jpg;NA\n"),
        ("numbered.csv", "id,shot,species\nc3,a1.v2.jpg,pug\n2,train/b2.jpg,NA\n"),
        ("timelapse.csv", "File,RelativePath,Species\na1.v2.jpg,train,pug\nb2.jpg,train,NA\n"),
        (
            "lists.jsonl",
            '{"file":"a1.v2","labels":["pug"]}\n{"file":"train/b2","labels":"NA"}\n{"file":"c3","labels":[]}',
        ),
        ("r.csv", '"","path","label"\n"1","a1.v2.jpg","pug"\n"2","train/b2.JPG","NA"\n"3","c3.png",NA\n'),
        ("plain.tsv", 'path\tlabel\tname\na1.v2.jpg\tpug\t"Canis" Doe, 2002\ntrain/b2.JPG\tNA\t\n'),
        ("inches.tsv", 'path\tnote\tlabel\na1.v2.jpg\t"big\tpug\ntrain/b2.JPG\t12"\tNA\n'),
        (
            "inat.csv",
            "id,image_url,scientific_name,common_name\na1.v2,http://x/1/medium.jpg,pug,dog\ntrain/b2,http://x/2/medium.jpg,NA,dog\n",
        ),
        (
            "urls.csv",
            "n,link,tag\n1,https://x/set/train/a1.v2.png?s=1,pug\n2,https://x/set/train/b2.jpg,NA\n3,https://x/south/b2.jpg,x\n",
        ),
        (
            "studio.json",
            [
                {"id": 1, "image": "/data/upload/3/0a1b2c3d-a1.v2.jpg", "choice": "pug"},
                {"image": "/data/local-files/?d=train/b2.JPG", "choice": {"choices": ["NA"]}},
            ],
        ),
        ("sites.csv", "Survey 2024,,\nwhere,shot,animal tag\ntrain,a1.v2.jpg,pug\ntrain,b2.jpg,NA\n"),
        (
            "ecotaxa.tsv",
            "object_annotation_status\tobject_annotation_category\timg_file_name\n[t]\t[t]\t[t]\n"
            "validated\tpug\ta1.v2.jpg\nvalidated\tNA\ttrain/b2.JPG\npredicted\tpug\tc3.png\n",
        ),
        (
            "checked.csv",
            "path,predicted_label,class,Verified\na1.v2.jpg,x,pug,yes\ntrain/b2.JPG,x,NA,TRUE\nc3.png,x,pug,FALSE\n",
        ),
        (
            "_classes.csv",
            "filename, pug, NA, Unlabeled\na1.v2.jpg, 1, 0, 0\ntrain/b2.JPG, 0, 1, 0\n"
            "c3.png, 0, 0, 1\nnorth/b2.jpg, 1, 1, 0\n",
        ),
        (
            "twice.csv",
            "path,label\na1.v2.jpg,pug\na1.v2.jpg,person\na1.v2.jpg,\ntrain/b2.JPG,NA\nc3.png,pug\nc3.png,NA\nnorth/b2.jpg,pug;NA\n",
        ),
        ("numbered_too.csv", "path,target,class name\na1.v2.jpg,0,pug\ntrain/b2.JPG,1,NA\nc3.png,-1,unknown\n"),
        ("names.json", {"a1.v2.jpg": "pug", "train/b2.JPG": "NA"}),
        ("train.csv", "id,label,species,checked\na1.v2,,pug,\nb2,,NA,\n"),
        (
            "boxes.json",
            [
                {
                    "data": {"image": "a1.v2.jpg"},
                    "annotations": [{"id": 1, "result": [{"value": {"choices": ["pug"]}}]}],
                },
                {"data": {"image": "train/b2.JPG"}, "annotations": [{"x": 2, "rectanglelabels": ["NA"]}] * 2},
            ],
        ),
        ("ticks.csv", "file,pug,NA\na1.v2.jpg,1,\ntrain/b2.JPG,,1\nc3.png,,\nnorth/b2.jpg,,\n"),
        ("gaps.csv", "path,label\na1.v2.jpg,pug\na1.v2.jpg,n/a\ntrain/b2.JPG,NA\nc3.png,pug; badger\n"),
        *(
            ("guesses.csv", f"file,species,{column}\na1.v2.jpg,pug,{good}\ntrain/b2.JPG,NA,{good}\nc3.png,pug,{bad}\n")
            for column, good, bad in (
                ("human_verified", "True", "False"),
                ("is_prediction", "no", "yes"),
                ("label_source", "manual", "model_prediction"),
                ("status", "validated", ""),
            )
        ),
        ("quoted.tsv", 'path\tnote\tlabel\na1.v2.jpg\t"two\nlines"\t"pug"\ntrain/b2.JPG\t\tNA\n'),
    ],
)
def test_each_tools_table_gives_the_same_labels(read, name, content):
    assert read({name: content}) == ["pug", "NA", None, None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,label\nb2,pug\n", "could be any of"),
        ("t.csv", "file,class,species\nc3.png,Aves,heron\n", "--label-column:\n  class: 'Aves'\n  species: 'heron'"),
        ("t.csv", "file,colour,size\nc3.png,red,big\n", "Nothing says which column .* --label-column"),
        ("t.csv", "left,right,label\nc3.png,a1.v2.jpg,x\n", "--path-column:\n  left: 'c3.png'\n  right"),
        ("t.csv", "c3.png,x\na1.v2.jpg,y\n", "no header row"),
        ("t.csv", "path,label\nX:/a/c3.png,x\nX:/b/c3.png,y\n", "could both be 'train/c3.png'"),
        ("t.json", {"images": []}, "neither COCO Camera Traps nor .* no 'categories'"),
        ("t.json", "[1, 2", "neither COCO"),
        ("t.jsonl", "[1]", "line 1 is not a JSON object"),
    ],
)
def test_an_ambiguous_table_is_explained(read, name, content, message):
    with pytest.raises(TaxoscopeError, match=message):
        read({name: content})


def test_the_user_may_name_the_columns(read):
    table = {"t.csv": "left,right,class,species\nc3.png,a1.v2.jpg,Aves,heron\n"}
    assert read(table, path="Right", label="class") == ["Aves", None, None, None]
    with pytest.raises(TaxoscopeError, match="--label-column is 'kind', .* no such column"):
        read(table, path="left", label="kind")


def test_a_row_of_an_absent_photo_does_not_label_its_namesake(read):
    assert read({"t.csv": "path,label\ntrain/a1.v2.jpg,a\ntrain/b2.JPG,b\nsouth/c3.png,c\n"}) == ["a", "b", None, None]


def test_an_epithet_is_joined_to_its_genus_and_a_machines_guess_is_no_label(read):
    table = """filename,identified_by,class,order,genus,species,common_name
a1.v2.jpg,A. Person,Aves,Tinamiformes,Tinamus,major,Great Tinamou
train/b2.JPG,A. Person,Aves,Cuculiformes,Crotophaga,major,Greater Ani
c3.png,Computer vision,Aves,Cuculiformes,Crotophaga,major,Greater Ani
north/b2.jpg,A. Person,Aves,Cuculiformes,Crotophaga,,Ani species
"""
    assert read({"images.csv": table}) == ["Tinamus major", "Crotophaga major", None, None]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("0.0 1.00 -1.0 1", ["0", "1", None, "1"]), ("1.0 1.10 1.1 007", ["1.0", "1.10", "1.1", "007"])],
)
def test_whole_numbers_that_were_saved_as_floats(read, cells, expected):
    rows = "".join(f"{path},{cell}\n" for path, cell in zip(PATHS, cells.split(), strict=True))
    assert read({"t.csv": f"path,label\n{rows}"}) == expected


def test_a_table_of_one_split_leaves_the_other_its_folders(tmp_path):
    for seed, path in enumerate(["train/cat/1.jpg", "train/dog/1.jpg", "val/a.jpg"]):
        picture(tmp_path / "in" / path, seed)
    (table := tmp_path / "val.csv").write_text("ImageId,Class\na,cat\n")
    packed = labels(taxoscope.pack(tmp_path / "in", tmp_path / "out", labels=table))
    assert packed == {"train/cat/1.jpg": "cat", "train/dog/1.jpg": "dog", "val/a.jpg": "cat"}
    table.write_text("ImageId,Class\na,0\n")
    with pytest.raises(TaxoscopeError, match="labels only test images"):
        taxoscope.pack(tmp_path / "in", tmp_path / "again", labels=table)


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        (
            "genus_name,species_name",
            ["Ardea,alba", "Tyto,alba", "Ardea,sp.", "unknown,unknown"],
            "Ardea alba|Tyto alba||",
        ),
        ("Genus,Species", ["Ardea,Alba", "Tyto,Alba", "Ardea,", ",Blank"], "Ardea alba|Tyto alba||Blank"),
        ("class_id", ["1.0", "2.0", "nan", "1"], "1|2||1"),
        ("label", ["person", "human", "fox", "Person"], "human|human|fox|human"),
        ("cap,label,lid", ["1,0,0", "0,1,0", "0,0,1", "1,0,0"], "cap|label|lid|cap"),
        ("species,corrected_species", ["fox,fox", "fox,dog", "fox,fox", "cat,cat"], None),
        ("split", ["train", "train", "test", "test"], None),
    ],
)
def test_columns_give_their_classes_or_ask(read, header, cells, expected):
    files = {"t.csv": f"path,{header}\n" + "".join(f"{path},{row}\n" for path, row in zip(PATHS, cells, strict=True))}
    if expected:
        assert read(files) == [name or None for name in expected.split("|")]
    else:
        with pytest.raises(TaxoscopeError, match="--label-column"):
            read(files)


@pytest.mark.parametrize(
    "members", [("0.jpg", "0_mask.png"), ("0.seg_map.png", "0.image.png"), ("0.left.jpg", "0.right.jpg")]
)
def test_a_sample_of_several_images_gives_one_with_its_label(tmp_path, members):
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for name, content in {"0.cls": b"7", **{name: encoded(n) for n, name in enumerate(members)}}.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    photo = "0.image.png" if "0.image.png" in members else members[0]
    assert labels(taxoscope.pack(tmp_path / "set.tar", tmp_path / "out")) == {photo: "7"}


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("a/1.jpg b/2.tif", "a/mask_1.png b/2_cp_masks.png a/1.jpg.mask.png"),
        ("train/1.jpg train/2.jpg", "train_masks/1_mask.png train_masks/2_mask.png"),
        ("images/1.jpg", "annotations/trimaps/1.png"),
        ("mask/1.png no_mask/1.jpg with_mask/1.jpg", ""),
    ],
)
def test_masks_are_left_out_and_classes_about_masks_are_not(tmp_path, photos, masks):
    for seed, path in enumerate(f"{photos} {masks}".split()):
        picture(tmp_path / "in" / path, seed)
    assert sorted(labels(taxoscope.pack(tmp_path / "in", tmp_path / "out"))) == photos.split()


def test_tars_are_read_as_tables_are(tmp_path):
    stored = {"a": "1.0", "b": 1, "c": ["2", "person"], "d": ["1", "2"], "e": "unknown"}
    samples = {
        key: {"jpg": encoded(ord(key)), "json": json.dumps({"label": label}).encode()} for key, label in stored.items()
    }
    write_samples(tmp_path / "set.tar", samples)
    packed = labels(taxoscope.pack(tmp_path / "set.tar", tmp_path / "out"))
    assert packed == {"a.jpg": "1", "b.jpg": "1", "c.jpg": "2", "d.jpg": None, "e.jpg": None}


def test_a_person_is_a_human_in_the_camera_trap_standards(read):
    content = {
        "images": [{"id": number, "file_name": path} for number, path in enumerate(PATHS)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(["person", "human", "fox"])],
        "annotations": [{"image_id": image, "category_id": kind} for image, kind in [(0, 0), (1, 1), (2, 0), (2, 2)]],
    }
    assert read({"cct.json": content}) == ["human", "human", "fox", None]


@pytest.mark.parametrize("words", [["pack", "in"], ["discover", "in"], ["discover", "in", "--run", "run"]])
def test_a_dry_run_says_what_would_be_read_and_writes_nothing(read, tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("photo,kind,size\nc3.png,pug,1\ngone.png,pug,2\n")
    before = set(tmp_path.rglob("*"))
    app([*words, "--labels", "t.csv", "--label-column", "kind", "--dry-run"], standalone_mode=False)
    said = capsys.readouterr().out
    for part in (
        "from 'photo' of t.csv, and labels from 'kind'",
        "pug (1). Unlabelled images: 3",
        "gone.png",
        "4 training",
    ):
        assert part in said
    assert set(tmp_path.rglob("*")) == before


def test_coco_camera_traps(read, capsys):
    seen = [(0, 1, False), (0, 1, False), (0, 2, True), (1, 0, False), (2, 1, False), (2, 2, False)]
    content = {
        "images": [{"id": f"i{number}", "file_name": path} for number, path in enumerate(PATHS)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(["empty", "fox", "hare"])],
        "annotations": [
            {"id": "a", "image_id": f"i{image}", "category_id": category, "sequence_level_annotation": of_sequence}
            for image, category, of_sequence in seen
        ],
    }
    assert read({"cct.json": content}) == ["fox", "empty", None, None]
    assert "several classes, so they are left unlabelled: 'train/c3.png'" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["datapackage.json", "observations.csv", "media.csv"])
def test_camtrap_dp(read, given):
    media = """mediaID,deploymentID,timestamp,filePath,fileName,fileMediatype
m1,train,2024-05-01T10:00:00+02:00,train/a1.v2.jpg,,image/jpeg
m2,train,2024-05-01T08:00:05Z,https://example.org/assets/2/file,b2.JPG,image/jpeg
m3,train,2024-05-01T08:00:06Z,train/c3.png,NA,image/png
m4,north,2024-05-01T08:00:01Z,north/b2.jpg,b2.jpg,image/jpeg
m5,north,2024-05-01T08:00:02Z,north/b2.avi,b2.avi,video/x-msvideo
"""
    event = "2024-05-01T08:00:00Z,2024-05-01T08:00:05Z"
    observations = f"""observationID,deploymentID,mediaID,eventStart,eventEnd,observationType,scientificName
o1,train,NA,{event},animal,Vulpes vulpes
o2,train,m1,{event},blank,
o3,north,,{event},unclassified,
"""
    package = {"resources": [{"name": name, "path": f"{name}.csv"} for name in ("media", "observations")]}
    files = {"datapackage.json": package, "observations.csv": observations, "media.csv": media}
    assert read({given: None} | files) == ["blank", "Vulpes vulpes", None, None]
