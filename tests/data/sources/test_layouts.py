"""Folders that are not classes."""

import pytest
from helpers import picture
from packed import labels

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards


@pytest.fixture
def pack(tmp_path, capsys):
    def call(paths, **options):
        for seed, path in enumerate(paths):
            picture(tmp_path / "in" / path, seed)
        call.out = taxoscope.pack(tmp_path / "in", tmp_path / f"out{len(list(tmp_path.iterdir()))}", **options)
        call.said = capsys.readouterr().err
        return labels(call.out)

    return call


def test_bins_and_snapshots_are_passed_over_and_named(pack):
    litter = ["#recycle/heron/1.jpg", "@Recently-Snapshot/GMT/heron/1.jpg", "$Recycle.Bin/1.jpg", "heron/@eaDir/1.jpg"]
    kept = {f"{name}/1.jpg": name for name in ("heron", "trash", "recycle", "@home")}
    assert pack([*litter, *kept]) == kept
    assert "folders '#recycle', '$Recycle.Bin', '@Recently-Snapshot', '@eaDir'" in pack.said


def test_folders_that_name_no_class_unless_they_are_kept(pack):
    none = ["_unlabeled", "Unsorted", "unlabelled_images", "to sort", "No-Label", "Uncategorized", "unlabeled2017"]
    none += ["unknown", "Unidentified 2", "Photos from 2019", "New folder (2)", "100CANON", "DCIM"]
    classes = ["heron", "unsorted socks", "2019", "camera", "Folder", "none"]
    paths = {f"{name}/1.jpg": name if name in classes else None for name in none + classes}
    assert pack(paths) == paths and "Unlabelled images: 13, with those named" in pack.said
    assert "give --keep-class 100CANON" in pack.said and "'none' is taken as a class" in pack.said
    assert pack(paths, keep_classes=["Unknown"]) == paths | {"unknown/1.jpg": "unknown"}


def test_application_bundles_are_not_entered(pack):
    kept = {f"{name}/1.jpg": name for name in ("heron", "012.library")}
    bundles = ["Photos Library.photoslibrary/originals/A/1.jpeg", "heron/Lightroom Previews.lrdata/1.jpg"]
    assert pack([*bundles, *kept]) == kept and "'Photos Library.photoslibrary'" in pack.said


def test_a_year_beside_a_split_or_beside_unlabelled_changes_nothing(pack):
    expected = {f"{split}2017/{name}/1.jpg": name for split in ("train", "val") for name in ("cat", "dog")}
    expected["unlabeled2017/1.jpg"] = None
    assert pack(expected) == expected


@pytest.mark.parametrize(
    ("photo", "companion", "level"),
    [
        ("{}/1.jpg", "{}/1_mask.png", None),
        ("{}/scan (1).png", "{}/scan (1)_mask_2.png", None),
        ("{}/1.jpg", "{}/1.depth.tif", None),
        ("{}/images/1.png", "{}/masks/1.png", 1),
        ("{}/1.png", "{}/masks/1.png", None),
        ("JPEGImages/{}/1.jpg", "SegmentationClass/{}/1.png", 2),
    ],
)
def test_a_photos_mask_is_no_photo(pack, photo, companion, level):
    expected = {photo.format(name): name for name in ("cat", "dog")}
    assert pack([*expected, *(companion.format(name) for name in ("cat", "dog"))], label_level=level) == expected
    assert "Left out 2 masks and the like" in pack.said


def test_a_mask_may_be_what_a_photo_shows(pack):
    expected = {
        "mask/1.jpg": "mask",
        "bare/1.jpg": "bare",
        "bare/2_mask.jpg": "bare",
        "unlabelled/1.jpg": None,
        "1.jpg": None,
    }
    assert pack(expected) == expected


@pytest.mark.parametrize(("train", "test"), [("Training", "Test"), ("seg_train", "seg_test"), ("TrainSet", "val set")])
def test_other_names_for_splits(pack, train, test):
    expected = {f"{split}/{name}/1.jpg": name for split in (train, test) for name in ("apple", "pear")}
    assert pack(expected) == expected and "Warning" not in pack.said
    assert Shards(str(pack.out)).manifest.counts == {"train": 2, "test": 2}


@pytest.mark.parametrize(
    ("folders", "level", "held_out"),
    [
        (["StationA", "StationB"], 2, 0),
        (["images"], 2, 0),
        (["CUB_200_2011/images"], 3, 0),
        (["fruit/train", "fruit/test"], 3, 2),
        (["train/north", "train/south", "test/north"], 3, 2),
        (["seg_train/seg_train", "seg_test/seg_test"], 3, 2),
    ],
)
def test_a_deeper_level_is_refused_until_one_is_picked(pack, folders, level, held_out):
    expected = {f"{folder}/{name}/1.jpg": name for folder in folders for name in ("001.cat", "002.civet")}
    with pytest.raises(TaxoscopeError, match=f"'002.civet'. If those are the classes, give --label-level {level}."):
        pack(expected)
    expected |= {f"{folders[0]}/unlabelled/a/1.jpg": None, f"{folders[0]}/loose.jpg": None}
    assert pack(expected, label_level=level) == expected and "Warning" not in pack.said
    assert Shards(str(pack.out)).manifest.counts["test"] == held_out


def test_dates_and_cards_within_classes_suggest_nothing(pack):
    expected = {f"{name}/{inner}/1.jpg": name for name in ("cat", "civet") for inner in ("2024-05", "100RECNX")}
    assert pack(expected) == expected and "Warning" not in pack.said


@pytest.mark.parametrize(("level", "message"), [(0, "1 is the top"), (2, "Give a lower level")])
def test_a_level_that_is_not_there(pack, level, message):
    with pytest.raises(TaxoscopeError, match=message):
        pack(["cat/1.jpg"], label_level=level)
