"""`discover` from folders to tables, and its rounds of feedback."""

import csv
import json
import shutil

import pytest
from helpers import command, losses, photo, small_discovery, table, unsorted_photos

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.taxonomy import Taxonomy


@pytest.fixture
def discover(rank, vit_folder, tmp_path):
    """Returns the rows of `assignments.csv` by path."""

    def call(folder="photos", run="run", settings=None, **options):
        overrides = small_discovery(vit_folder) | (settings or {})
        rank(taxoscope.discover, tmp_path / folder, tmp_path / run, overrides=overrides, **options)
        return {row["path"]: row for row in table(tmp_path / run / "assignments.csv")}

    return call


def categories(rows, tints):
    """The categories that each true class was given."""
    return [sorted({rows[path]["category"] for path in tints if tints[path] == t}) for t in sorted(set(tints.values()))]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_pitfall_10_a_folder_needs_no_setting_on_any_number_of_ranks(discover, vit_folder, tmp_path):
    tints, settings = unsorted_photos(tmp_path / "photos"), small_discovery(vit_folder) | {"log.every": 1}
    before, words = contents(tmp_path / "photos"), [f"{key}={value}" for key, value in settings.items()]
    done = command("discover", "photos", "--run", "two", "--nproc", 2, *words, cwd=tmp_path)
    assert "5 categories: 3 known and 2 new." in done.stdout and contents(tmp_path / "photos") == before
    rows = discover(settings=settings)
    assert sorted(categories(rows, tints)) == [["crane"], ["egret"], ["heron"], ["novel-001"], ["novel-002"]]
    assert [row["category"] for row in table(tmp_path / "two/assignments.csv")] == [
        r["category"] for r in rows.values()
    ]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "run"), rel=0.01, abs=1e-4)

    edges = Taxonomy.read(tmp_path / "run/taxonomy.csv").edges
    for path, row in rows.items():
        assert row["novel"] == ("true" if tints[path] > 2 else "false") and (row["parent"], row["category"]) in edges
    estimate = json.loads((tmp_path / "run/results.json").read_text())["estimate"]
    assert estimate["range"][0] <= estimate["classes"] == max(estimate["curve"], key=lambda point: point[1])[0] == 5


@pytest.mark.parametrize("classes", [4, 12])
def test_pitfall_3_a_wrong_count_is_obeyed_and_the_estimate_still_given(discover, tmp_path, classes):
    unsorted_photos(tmp_path / "photos", novel=3)
    discover(settings={"classes": classes})
    assert len(taxoscope.load(tmp_path / "run").categories) == classes
    assert abs(json.loads((tmp_path / "run/results.json").read_text())["estimate"]["classes"] - 6) <= 1


def test_pitfall_9_hidden_labels_and_file_names_change_nothing(discover, tmp_path):
    tints = unsorted_photos(tmp_path / "photos")
    moves = {path: f"Unlabeled/z/{999 - n}.png" if "unlabelled" in path else path for n, path in enumerate(tints)}
    for old, new in moves.items():
        (tmp_path / "renamed" / new).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "photos" / old, tmp_path / "renamed" / new)
    rows, renamed = discover(), discover("renamed", "other")
    assert [renamed[new]["category"] for new in moves.values()] == [rows[old]["category"] for old in moves]

    found = []
    for run, hidden in (("true", lambda n, tint: tint), ("scrambled", lambda n, tint: 3 + n % 2)):
        lines = [f"{path},{tint if tint < 3 else hidden(n, tint)}\n" for n, (path, tint) in enumerate(tints.items())]
        (tmp_path / "labels.csv").write_text("path,label\n" + "".join(lines))
        split = {"split.known_classes": 3, "split.label_fraction": 0.3, "split.protocol": "gcd"}
        found.append(discover(run=run, settings=split, labels=tmp_path / "labels.csv"))
    scores = [json.loads((tmp_path / run / "results.json").read_text())["novel"] for run in ("true", "scrambled")]
    assert found[0] == found[1] and scores == [100, 50]


def test_a_wrong_label_is_kept_and_pointed_out_and_nothing_is_invented(discover, tmp_path):
    unsorted_photos(tmp_path / "photos", novel=0)
    photo(tmp_path / "photos/heron/misfiled.png", 99, tint=1)
    rows = discover()
    assert rows["heron/misfiled.png"]["category"] == "heron" and {row["novel"] for row in rows.values()} == {"false"}
    doubts = table(tmp_path / "run/doubtful_labels.csv")
    assert [(row["path"], row["suggestion"]) for row in doubts] == [("heron/misfiled.png", "egret")]


def test_rounds_keep_ids_edits_features_and_earlier_results(discover, rank, tmp_path):
    tints, run = unsorted_photos(tmp_path / "photos", novel=3), tmp_path / "run"
    first = discover()
    issued, names = (run / "assignments.csv").read_bytes(), categories(first, tints)
    assert discover() == first and "already finished" in rank.said and not (run / "rounds").exists()

    # One row is edited in a spreadsheet, which saves with semicolons and decimal commas.
    with (tmp_path / "edited.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, first["heron/0-0.png"], delimiter=";")
        writer.writeheader()
        for path, row in first.items():
            edit = {"category": "stork"} if path == "unlabelled/3-0.png" else {}
            writer.writerow(row | edit | {"confidence": row["confidence"].replace(".", ",")})
    names[3] = ["stork"]
    assert categories(discover(labels=tmp_path / "edited.csv"), tints) == names and "Embedding" not in rank.said
    assert json.loads((run / "run.json").read_text())["split"]["labelled"] == 3 * 6 + 1
    assert (run / "rounds/1/assignments.csv").read_bytes() == issued

    (tmp_path / "photos/ibis").mkdir()
    (tmp_path / "photos/unlabelled/4-0.png").rename(tmp_path / "photos/ibis/4-0.png")
    tints["ibis/4-0.png"] = tints.pop("unlabelled/4-0.png")
    for number in range(20):
        photo(tmp_path / f"photos/{number}.png", number, tint=6)
        tints[f"{number}.png"] = 6
    assert categories(discover(), tints) == [*names[:4], ["ibis"], names[5], ["novel-004"]]
    assert "Embedding 20 images" in rank.said and len(taxoscope.load(run / "rounds/2").categories) == 6


def test_a_given_tree_gains_the_new_categories_and_can_be_passed_back(discover, tmp_path):
    unsorted_photos(tmp_path / "photos")
    (tmp_path / "tree.csv").write_text("parent,child\nbirds,pale\nbirds,crane\npale,heron\npale,egret\n")
    rows = discover(taxonomy=tmp_path / "tree.csv")
    tree = Taxonomy.read(tmp_path / "run/taxonomy.csv")
    assert sorted(tree.leaves) == ["crane", "egret", "heron", "novel-001", "novel-002"]
    assert (
        {*Taxonomy.read(tmp_path / "tree.csv").edges}
        < {*tree.edges}
        == {
            ("birds", "pale"),
            *((row["parent"], row["category"]) for row in rows.values()),
        }
    )
    assert discover(taxonomy=tmp_path / "run/taxonomy.csv") == rows


def test_fine_tuning_moves_the_last_block(discover, tmp_path, vit_folder):
    from safetensors.numpy import load_file

    tints = unsorted_photos(tmp_path / "photos")
    photo(tmp_path / "photos/heron/misfiled.png", 99, tint=1)  # or there would be nothing to learn
    assert categories(discover(settings={"method.finetune": True}), tints)[:3] == [["heron"], ["egret"], ["crane"]]
    before, after = load_file(vit_folder / "model.safetensors"), load_file(tmp_path / "run/model.safetensors")
    assert (after["last.block.mlp.fc1.weight"] != before["blocks.5.mlp.fc1.weight"]).any()
    assert (after["backbone.network.blocks.4.mlp.fc1.weight"] == before["blocks.4.mlp.fc1.weight"]).all()


@pytest.mark.parametrize("sizes", [{"novel": 2}, {"novel": 1, "labelled": 1, "unlabelled": 1}])
def test_one_class_and_fewer_photos_than_a_batch(discover, rank, tmp_path, sizes):
    tints = unsorted_photos(tmp_path / "photos", ["a"], **sizes)
    found = categories(discover(), tints)
    assert found[0] == ["a"] and len({name for names in found for name in names}) == len(found)
    assert "the count is rough" in rank.said


def test_unreadable_photos_stop_it_or_are_recorded(discover, tmp_path):
    tints = unsorted_photos(tmp_path / "photos")
    for name in ("heron/cut.jpg", "empty.png"):
        (tmp_path / "photos" / name).write_bytes(b"")
    with pytest.raises(TaxoscopeError, match="(?s)--skip-bad.*empty.png.*heron/cut.jpg"):
        discover()
    assert discover(skip_bad=True).keys() == tints.keys()
    assert [row["path"] for row in table(tmp_path / "run/skipped.csv")] == ["empty.png", "heron/cut.jpg"]


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ({"known": []}, {}, "No photo in .* is labelled"),
        ({"novel": 0, "unlabelled": 0}, {}, "Every photo in .* is labelled"),
        ({}, {"classes": 2}, "too few for 3 known"),
        ({}, {"classes": 500}, "at most 85"),
        ({}, {"model.backbone": "resnet18"}, "no pretrained weights"),
    ],
)
def test_bad_input(discover, tmp_path, sizes, settings, message):
    unsorted_photos(tmp_path / "photos", **sizes)
    with pytest.raises(TaxoscopeError, match=message):
        discover(settings=settings)
    assert not list(tmp_path.glob("run/[!.]*"))


def test_weights_that_cannot_be_downloaded(tmp_path):
    unsorted_photos(tmp_path / "photos")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    done = command("discover", "photos", "--run", "run", cwd=tmp_path, env=offline, status=2)
    assert "hf download facebook/dinov2-small --local-dir FOLDER" in done.stderr
