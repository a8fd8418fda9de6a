import io
import os
import signal
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import photo_folder, picture, start, wait_until
from packed import labels, samples
from PIL import Image
from sklearn.datasets import load_digits

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards


def test_a_folder_keeps_its_pixels_and_labels(tmp_path, capsys):
    expected = {
        "heron/a.b.png": "heron",
        "heron/deep/er.PNG": "heron",
        "train/a.b.png": "train",
        "Unlabeled/x/y.png": None,
        "loose.png": None,
    }
    for seed, path in enumerate(expected):
        picture(tmp_path / "in" / path, seed)
    (tmp_path / "in/heron/._a.png").write_text("resource fork")
    (tmp_path / "in/heron/loop").symlink_to(tmp_path / "in")
    out = taxoscope.pack(tmp_path / "in", tmp_path / "out")
    assert labels(out) == expected
    for path, (_, pixels) in samples(out).items():
        assert np.array_equal(pixels, Image.open(tmp_path / "in" / path))
    assert "Ignored 1 files that are not images: 'hidden'" in capsys.readouterr().err


def test_digits_read_by_id_are_scikit_learns(digits):
    shards, original = Shards(str(digits)), load_digits()
    assert shards.manifest.counts == {"train": 1437, "test": 360}
    decoded = [np.asarray(Image.open(io.BytesIO(image)))[..., 0] for image in shards.read(np.arange(1797))]
    packed = sorted(
        (int(label), np.round(image / 255 * 16).tobytes())
        for label, image in zip(shards.index["label"], decoded, strict=True)
    )
    assert packed == sorted(zip(original.target, (image.tobytes() for image in original.images), strict=True))
    assert len(set(shards.index["label"][shards.index["shard"] == 0])) == 10


@pytest.mark.parametrize(
    "table",
    [
        "path,label\na/1.png,NA\nb/2.png,007\nb/3.png,\n",
        "\ufeffMy labels\r\n\r\nNote; Label ;PATH\r\nx;NA;.\\a\\1.png\r\n;;\r\n;007;./b/2.png\r\n",
        'label\tpath\n"NA"\tin/a/1.png\n007\tb/2.png',
    ],
)
def test_label_tables_as_people_save_them(tmp_path, table):
    for seed, path in enumerate(["a/1.png", "b/2.png", "b/3.png"]):
        picture(tmp_path / "in" / path, seed)
    (tmp_path / "labels.csv").write_bytes(table.encode())
    out = taxoscope.pack(tmp_path / "in", tmp_path / "out", labels=tmp_path / "labels.csv")
    assert labels(out) == {"a/1.png": "NA", "b/2.png": "007", "b/3.png": None}


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("labels", b"path,label\na/1.png,heron, grey\n", "line 2 has more cells"),
        ("labels", "path,label\na/1.png,héron\n".encode("cp1252"), "line 2 is not UTF-8.*CSV UTF-8"),
        ("labels", b'path,label\na/1.png,"big cat\nb/2.png,eel 12"\n', "line 3: the label .* spans lines"),
        ("labels", b"picture,kind,site\na/1.png,x,y\n", "--label-column"),
        ("labels", b"path,label\nelsewhere.png,x\n", "No path"),
        ("taxonomy", b"parent,child\nx,a\ny,a\n", "'a' has two parents, 'x' and 'y'"),
        ("taxonomy", b"parent,child\nroot,a\nx,y\ny,x\n", "cycle through 'x', 'y'"),
        ("taxonomy", b"parent,child\nroot,b\n", "no leaf for the classes 'a'"),
        ("classes", b"a\nmoth\n", "no images: 'moth'"),
    ],
)
def test_a_wrong_table_is_explained(tmp_path, option, content, message):
    picture(tmp_path / "in/a/1.png", 0)
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(TaxoscopeError, match=message):
        taxoscope.pack(tmp_path / "in", tmp_path / "out", **{option: tmp_path / "table.csv"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "table.csv"]


@pytest.mark.parametrize(
    ("numbers", "listed", "outcome"),
    [
        ("01", "\ufeffcat;\r\n\r\ngrey\u00a0dog;\r\n", None),
        ("12", "cat\ngrey dog", None),
        ("01", "My classes\n Class \tnote\ncat\tsmall\ngrey dog\t\n", None),
        ("37", "ID;class\n7;grey dog\n5;eel\n3;cat\n", None),
        ("01", "name\ncat\ngrey dog\n", "from 0 to 1, and .* has 3 lines"),
        ("02", "cat\ncat\ngrey dog\n", "2 different names"),
        (("001", "002"), "2\n1\n", "no images: '2', '1'"),
    ],
)
def test_a_class_list_names_numbered_labels_only_if_it_fits(tmp_path, numbers, listed, outcome):
    photo_folder(tmp_path / "in", names=numbers, train=1, test=0)
    (tmp_path / "list.csv").write_bytes(listed.encode())
    with pytest.raises(TaxoscopeError, match=outcome) if outcome else nullcontext():
        out = taxoscope.pack(tmp_path / "in", tmp_path / "out", classes=tmp_path / "list.csv")
        assert labels(out) == {f"{numbers[0]}/0.png": "cat", f"{numbers[1]}/0.png": "grey dog"}


def test_classes_max_side_and_taxonomy(tmp_path, capsys):
    photo_folder(tmp_path / "in", size=(40, 20))
    (tmp_path / "classes.txt").write_text("class02\r\n\r\nclass00\r\n")
    (tmp_path / "tree.csv").write_text("parent,child\nx,class00\ny,class02\n")
    options = {"classes": tmp_path / "classes.txt", "taxonomy": tmp_path / "tree.csv", "max_side": 10}
    out = taxoscope.pack(tmp_path / "in", tmp_path / "out", **options)
    manifest = Shards(str(out)).manifest
    assert (manifest.classes, manifest.counts) == (["class02", "class00"], {"train": 20, "test": 6})
    assert manifest.taxonomy == [("root", "x"), ("root", "y"), ("x", "class00"), ("y", "class02")]
    assert {pixels.shape for _, pixels in samples(out).values()} == {(5, 10, 3)}
    said = capsys.readouterr().err
    assert "get a common root: 'x', 'y'" in said and "Leaving out 26 images" in said


def test_unreadable_images_are_all_listed_or_recorded(tmp_path):
    good = picture(tmp_path / "in/a/good.jpg", 0, (64, 64))
    (tmp_path / "in/a/cut.jpg").write_bytes(good.read_bytes()[:900])
    (tmp_path / "in/a/text.png").write_text("no")
    with pytest.raises(TaxoscopeError, match=r"(?s)--skip-bad.*a/cut\.jpg.*a/text\.png"):
        taxoscope.pack(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    out = taxoscope.pack(tmp_path / "in", tmp_path / "out", skip_bad=True)
    assert list(labels(out)) == ["a/good.jpg"]
    assert list(Shards(str(out)).manifest.skipped) == ["a/cut.jpg", "a/text.png"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x-{0..9.tar", "brace"),
        ("https://ann:pw@host/shards", "Download https://host/shards first"),
        ("dataset:x", "Use digits"),
    ],
)
def test_a_wrong_source_is_explained(tmp_path, source, message):
    with pytest.raises(TaxoscopeError, match=message):
        taxoscope.pack(source, tmp_path / "out")


def test_nothing_is_overwritten(tmp_path):
    kept = picture(tmp_path / "out/mine.png", 0)
    with pytest.raises(TaxoscopeError, match="already exists"):
        taxoscope.pack("dataset:digits", tmp_path / "out")
    assert list(kept.parent.iterdir()) == [kept]


def test_a_killed_pack_leaves_nothing_that_looks_complete(tmp_path):
    photo_folder(tmp_path / "in", train=2, test=0)
    os.mkfifo(tmp_path / "in/class00/blocks.jpg")  # holds a worker until the kill
    process = start("pack", tmp_path / "in", tmp_path / "out")
    wait_until(lambda: list(tmp_path.glob(".out.packing/shards/*.tar")))
    process.send_signal(signal.SIGKILL)
    process.communicate()  # returns only when the workers, which share its output, are gone too
    assert not (tmp_path / "out").exists()
    (tmp_path / "in/class00/blocks.jpg").unlink()
    assert len(labels(taxoscope.pack(tmp_path / "in", tmp_path / "out"))) == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("damage", ["cut", "altered", "index", "newer", "escape"])
def test_damaged_shards_are_named(tmp_path, damage):
    out = taxoscope.pack(photo_folder(tmp_path / "in"), tmp_path / "out")
    file = out / {"index": "index.npy", "newer": "manifest.json", "escape": "manifest.json"}.get(
        damage, "train-000000.tar"
    )
    content = file.read_bytes()
    file.write_bytes(
        {
            "cut": content[:2048],
            "newer": content.replace(b'"format": 1', b'"format": 99'),
            "escape": content.replace(b'"train-0', b'"../train-0'),
        }.get(damage, content[:600] + b"\xff\xfe" + content[602:])
    )
    with pytest.raises(TaxoscopeError, match=file.name):
        Shards(str(out)).read(np.arange(40))


def test_packing_again_keeps_the_tree_while_it_has_every_class(tmp_path, capsys):
    (tree := tmp_path / "tree.csv").write_text("parent,child\nbirds,heron\nbirds,egret\n")
    first = taxoscope.pack(photo_folder(tmp_path / "in", names=["heron", "egret"]), tmp_path / "first", taxonomy=tree)
    again = taxoscope.pack(first, tmp_path / "again", max_side=8)
    assert Shards(str(again)).manifest.taxonomy == [("birds", "egret"), ("birds", "heron")]
    (table := tmp_path / "labels.csv").write_text("path,label\ntrain/heron/0.png,moth\n")
    assert Shards(str(taxoscope.pack(first, tmp_path / "moths", labels=table))).manifest.taxonomy is None
    assert "left out. It has no leaf for the classes 'moth'" in capsys.readouterr().err
    table.write_text("path,label\ntrain/heron/0.png,heron\ntrain/heron/1.png,fauna\n")
    tree.write_text("parent,child\nlife,fauna\nfauna,heron\nfauna,egret\n")
    deep = taxoscope.pack(first, tmp_path / "deep", taxonomy=tree)
    assert Shards(str(taxoscope.pack(deep, tmp_path / "nested", labels=table))).manifest.taxonomy is None
