"""The Semantic Shift Benchmark: from stand-ins for the makers' folders to the classes that each recipe knows."""

import hashlib
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT, photo_folder, picture, table
from packed import labels
from scipy.io import savemat

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.shards import Shards
from taxoscope.data.split import draw_split
from taxoscope.trainer import recipes

BIRDS = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "006.Least_Auklet", "200.Common_Yellowthroat"]


def split_of(shards, data, *overrides):
    return draw_split(Shards(str(shards)), recipes.load(f"{data}_simgcd", overrides).split)


def lay_out(root, images, texts=None):
    for seed, path in enumerate(images):
        picture(root / path, seed)
    for path, lines in (texts or {}).items():
        (root / path).write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture
def sets(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_DATASETS", str(tmp_path / "sets"))
    return tmp_path / "sets"


@pytest.mark.parametrize(
    ("name", "count", "digest"),
    [
        ("cub", 100, "81e53c490ac9"),
        ("cars", 98, "c7a71fa82c19"),
        ("aircraft", 50, "2cdbcb96c670"),
        ("herbarium19", 341, "983e48baa9c8"),
    ],
)
def test_the_lists_hold_the_published_indices(name, count, digest):
    rows = table(ROOT / f"data/lists/known_ssb_{name}.csv")
    assert len({row["class"] for row in rows}) == count
    assert hashlib.sha256(",".join(row["index"] for row in rows).encode()).hexdigest()[:12] == digest
    if name == "cub":
        assert all(int(row["class"][:3]) == int(row["index"]) + 1 for row in rows)
    if name == "herbarium19":
        folders = sorted(map(str, range(683)))
        assert all(row["class"] == folders[int(row["index"])] for row in rows)


def test_cub(sets, tmp_path):
    paths = [f"{bird}/{number}.jpg" for bird in BIRDS for number in range(5)]
    flags = [f"{image} {int(image % 5 != 0)}" for image in range(20, 0, -1)]
    texts = {"images.txt": [f"{image} {path}" for image, path in enumerate(paths, 1)], "train_test_split.txt": flags}
    lay_out(root := sets / "CUB_200_2011", [f"images/{path}" for path in paths], texts)
    for number, source in enumerate(("dataset:cub", root, sets)):
        shards = Shards(str(out := taxoscope.pack(source, tmp_path / f"out{number}")))
        assert shards.manifest.classes == BIRDS
        assert sorted(list(shards.paths())[16:]) == [f"images/{bird}/4.jpg" for bird in BIRDS]
    assert labels(out) == {f"images/{path}": path.partition("/")[0] for path in paths}
    split = split_of(out, "cub")
    assert split.pools.known == (BIRDS[0], *BIRDS[2:])
    assert (len(split.pools.labelled), len(split.scored), split.scored_on) == (6, 10, "unlabelled training images")
    lay_out(root, [], {"train_test_split.txt": flags[1:]})
    with pytest.raises(TaxoscopeError, match="train_test_split.txt lacks image 20"):
        taxoscope.pack(root, tmp_path / "again")


@pytest.mark.parametrize("small", ["small-", ""])
def test_herbariums_list_counts_folders_sorted_as_text(sets, tmp_path, small):
    images = [f"{small}{part}/{n}/00000.jpg" for part in ("train", "validation") for n in (0, 1, 2, 3, 10, 100, 101)]
    lay_out(root := sets / "herbarium_19", [*images, f"{small}test/00000.jpg"])
    (root / f"{small}train/0/._00000.jpg").write_text("not an image")
    out = taxoscope.pack("dataset:herbarium19" if small else root, tmp_path / "out")
    assert labels(out) == {path: path.split("/")[1] for path in images}
    assert Shards(str(out)).manifest.counts == {"train": 7, "test": 7}
    # The folders 0, 1, 2, 3, 10, 100 and 101 have the indices 0, 1, 112, 223, 2, 3 and 4.
    assert split_of(out, "herbarium19").pools.known == ("0", "1", "2", "3", "100")


def test_aircraft_trains_on_trainval_and_ignores_the_order_of_its_variants(sets, tmp_path):
    variants = ["Yak-42", "F/A-18", "An-12", "737-600", "A300B4", "Tu-154"]
    lines = [f"{number} {variant}" for number, variant in enumerate(variants * 3)]
    texts = {"variants.txt": variants, "images_variant_trainval.txt": lines[:12], "images_variant_test.txt": lines[12:]}
    lay_out(sets / "fgvc-aircraft-2013b/data", [f"images/{number}.jpg" for number in range(18)], texts)
    split = split_of(taxoscope.pack("dataset:aircraft_ssb", tmp_path / "out"), "aircraft_ssb")
    assert split.pools.known == ("A300B4", "An-12", "F/A-18", "Yak-42")
    assert (len(split.pools.labelled), len(split.pools.unlabelled)) == (4, 8)


def test_cars_have_the_same_known_classes_in_either_order(sets, tmp_path):
    names = ["AM General Hummer SUV 2000", "Acura RL Sedan 2012", "Acura TL Sedan 2012", "Acura Integra Type R 2001"]
    images = [f"cars_{part}/{number}.jpg" for part in ("train", "test") for number in range(4)]
    lay_out(root := sets / "stanford_cars", images)
    (root / "devkit").mkdir()
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(names, object)})
    rows = np.array([(number + 1, f"{number}.jpg") for number in range(4)], [("class", "O"), ("fname", "O")])
    for file in ("devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"):
        savemat(root / file, {"annotations": rows})
    for name, order in (("cars_ssb", names), ("cars", sorted(names))):
        out = taxoscope.pack(f"dataset:{name}", tmp_path / name)
        assert Shards(str(out)).manifest.classes == order
        assert split_of(out, "cars_ssb").pools.known == tuple(names[:3])


@pytest.mark.parametrize(
    ("data", "known", "novel"),
    [
        ("cub", ["American_Crow", "Black footed albatross"], ["Cardinal", "Laysan_Albatross"]),
        ("aircraft_ssb", ["F-A-18"], ["F-16A_B"]),
        ("herbarium19", ["000", "002"], ["010"]),
    ],
)
def test_a_respelled_subset_knows_the_listed_classes_that_it_has(tmp_path, capsys, data, known, novel):
    out = taxoscope.pack(photo_folder(tmp_path / "in", names=known + novel, train=2, test=1), tmp_path / "out")
    assert split_of(out, data).pools.known == tuple(known)
    assert f"the data has {len(known)} of the " in capsys.readouterr().err


def test_other_names_go_by_position_only_in_a_whole_set(tmp_path, capsys):
    out = taxoscope.pack(photo_folder(tmp_path / "in", classes=100, train=2, test=0), tmp_path / "out")
    split = split_of(out, "aircraft_ssb")
    assert split.pools.known[4:8] == ("class04", "class05", "class10", "class11")
    assert Counter(split.truth < 50) == {True: 50, False: 100} and "by position" in capsys.readouterr().err
    with pytest.raises(TaxoscopeError, match="none of them. Set split.known_classes to a number, such as 50"):
        split_of(out, "cub")
    assert split_of(out, "cub", "split.known_classes=2").pools.known == ("class00", "class01")
