"""`discover` from folders to tables."""

import json
import shutil

import pytest
from forked import Launch, forked
from helpers import TRAINED, categories, command, losses, photo, small_discovery, table, unsorted_photos, wait_until
from stand_in import edit

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.taxonomy import Taxonomy


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_a_folder_needs_no_setting_on_any_number_of_ranks(discover, vit_folder, tmp_path):
    tints, settings = unsorted_photos(tmp_path / "photos"), small_discovery(vit_folder) | TRAINED | {"log.every": 1}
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
def test_a_wrong_count_is_obeyed_and_the_estimate_still_given(discover, tmp_path, classes):
    unsorted_photos(tmp_path / "photos", novel=3)
    discover(settings={"classes": classes})
    assert len(taxoscope.load(tmp_path / "run").categories) == classes
    assert abs(json.loads((tmp_path / "run/results.json").read_text())["estimate"]["classes"] - 6) <= 1


def test_hidden_labels_and_file_names_change_nothing(discover, tmp_path):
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


def test_junk_and_copies_are_marked_and_make_no_category(discover, tmp_path):
    from PIL import Image

    tints, photos = unsorted_photos(tmp_path / "photos"), tmp_path / "photos"
    for number in range(12):
        Image.new("RGB", (40, 40), (number,) * 3).save(photos / f"black-{number}.png")
    shutil.copy(photos / "heron/0-0.png", photos / "a copy.png")
    Image.open(photos / "unlabelled/4-3.png").save(photos / "resaved.bmp")
    rows = discover()
    assert len({rows[path]["category"] for path in tints}) == len(taxoscope.load(tmp_path / "run").categories) == 5
    assert {path: row["quality"] for path, row in rows.items() if row["quality"]} == {
        f"black-{number}.png": "black" for number in range(12)
    }
    assert {row["novel"] for row in rows.values() if row["quality"]} == {"false"}
    copies = {path: row["duplicate_of"] for path, row in rows.items() if row["duplicate_of"] and not row["quality"]}
    assert copies == {"a copy.png": "heron/0-0.png", "unlabelled/4-3.png": "resaved.bmp"}
    assert (rows["a copy.png"]["category"], rows["a copy.png"]["confidence"]) == ("heron", "1.0")
    assert list(rows["a copy.png"])[6:] == ["unfamiliar", "quality", "duplicate_of", "source", "id"]
    assert "12 junk frames left out" in (tmp_path / "run/report.html").read_text()

    photo(tmp_path / "unseen.png", 0, tint=5)
    later = [photos / "black-3.png", tmp_path / "unseen.png", photos / "heron/0-0.png", photos / "a copy.png"]
    black, unseen, first, copy = taxoscope.load(tmp_path / "run").predict(later)
    assert (black["quality"], unseen["quality"], first["duplicate_of"]) == ("black", "", copy["path"])
    assert unseen["unfamiliar"] is True and unseen["confidence"] < 0.5 and copy["unfamiliar"] is False


def test_a_round_follows_labels_that_come_and_go_and_new_photos(discover, tmp_path):
    tints = unsorted_photos(tmp_path / "photos")
    discover()
    edit(tmp_path / "run/assignments.csv", {f"unlabelled/3-{number}.png": "ibis" for number in range(3)})
    assert categories(discover(), tints)[3] == ["ibis"]
    (tmp_path / "run/edits.csv").unlink()
    assert categories(discover(), tints)[3][0].startswith("novel")
    for number in range(12):
        photo(tmp_path / f"photos/later-{number}.png", number, tint=5)
    assert len({row["category"] for row in discover().values()}) == 6


def test_an_unfinished_round_is_scored_with_its_memory(discover, tmp_path):
    unsorted_photos(tmp_path / "photos", novel=0, labelled=16, unlabelled=0)
    discover(settings=TRAINED | {"split.known_classes": 2, "split.label_fraction": 0.5, "split.protocol": "gcd"})
    finished = taxoscope.evaluate(tmp_path / "run")["all"]
    (tmp_path / "run/model.safetensors").unlink()
    assert taxoscope.evaluate(tmp_path / "run")["all"] == finished > 60


def test_fine_tuning_moves_the_last_block(discover, tmp_path, vit_folder):
    from safetensors.numpy import load_file

    tints = unsorted_photos(tmp_path / "photos")
    photo(tmp_path / "photos/heron/misfiled.png", 99, tint=1)  # or there would be nothing to learn
    assert categories(discover(settings=TRAINED | {"method.finetune": True}), tints)[:3] == [
        ["heron"],
        ["egret"],
        ["crane"],
    ]
    before, after = load_file(vit_folder / "model.safetensors"), load_file(tmp_path / "run/model.safetensors")
    # Some weights grew, which weight decay alone would not do.
    assert (abs(after["last.block.mlp.fc1.weight"]) > abs(before["blocks.5.mlp.fc1.weight"])).any()
    assert (after["backbone.network.blocks.4.mlp.fc1.weight"] == before["blocks.4.mlp.fc1.weight"]).all()


@pytest.mark.parametrize(("sizes", "count"), [({"novel": 2}, 3), ({"novel": 1, "labelled": 1, "unlabelled": 1}, 2)])
def test_one_class_and_fewer_photos_than_a_batch(discover, rank, tmp_path, sizes, count):
    tints = unsorted_photos(tmp_path / "photos", ["a"], **sizes)
    found = categories(discover(), tints)
    assert found[0] == ["a"] and len({name for names in found for name in names}) == count
    assert "the count is rough" in rank.said


@pytest.mark.parametrize("tree", [None, "parent,child\nbirds,ibis\nbirds,stork\n"])
def test_with_no_label_it_gives_groups_and_says_that_nothing_set_their_scale(discover, rank, tmp_path, tree):
    tints, run = unsorted_photos(tmp_path / "photos", known=[], novel=3), tmp_path / "run"
    (tmp_path / "tree.csv").write_text(tree or "")
    rows = discover(taxonomy=tree and tmp_path / "tree.csv")
    assert sorted(categories(rows, tints)) == [["novel-001"], ["novel-002"], ["novel-003"]]
    assert "nothing set the scale" in rank.said and "nothing set the scale" in (run / "report.html").read_text()
    assert not tree or {row["parent"] for row in rows.values()} == {"birds"}
    assert discover() == rows and "already finished" in rank.said
    for tint in range(3):
        photo(tmp_path / f"truth/{tint}/0.png", 50, tint), photo(tmp_path / f"truth/{tint}/1.png", 51, tint)
    assert taxoscope.evaluate(run, taxoscope.pack(tmp_path / "truth", tmp_path / "s"))["all"] == 100

    edit(run / "assignments.csv", {f"unlabelled/{t}-{n}.png": ("ibis", "new")[t] for t in (0, 1) for n in range(4)})
    assert categories(discover(), tints)[:2] == [["ibis"], ["new"]]
    assert "set the scale" not in rank.said + (run / "report.html").read_text()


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
        ({"known": []}, TRAINED, "training needs labels"),
        ({}, {"train.steps": 0, "method.finetune": True}, "trains nothing"),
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


def test_an_interrupted_run_keeps_its_features(vit_folder, tmp_path):
    unsorted_photos(tmp_path / "photos", unlabelled=400)
    words = ["discover", tmp_path / "photos", "--run", tmp_path / "run"]
    words += [f"{key}={value}" for key, value in small_discovery(vit_folder, **{"model.image_size": 160}).items()]
    with Launch(*words, env=(cache := {"TAXOSCOPE_CACHE": str(tmp_path / "cache")})):
        wait_until(lambda: list(tmp_path.glob("cache/store/features-*/*.segment")))
    kept = {file: file.read_bytes() for file in tmp_path.glob("cache/store/features-*/*.segment")}
    forked(*words, env=cache)
    files = {file: file.read_bytes() for file in tmp_path.glob("cache/store/features-*/*.segment")}
    assert kept.items() <= files.items()
    assert sum(int.from_bytes(content[:8], "little") for content in files.values()) == 2030


def test_it_is_scored_on_a_fully_labelled_set_and_tracked_when_asked(discover, tmp_path):
    from mlflow import MlflowClient

    names = ["$a_{$", "=egret", "crane'; --", "avocet", "ibis"]
    unsorted_photos(tmp_path / "photos", names[:3])
    discover(settings={"tracking.uri": (uri := f"sqlite:///{tmp_path}/m.db")})
    (tracked,) = MlflowClient(uri).search_runs(["1"])
    assert (tracked.info.status, tracked.data.params["classes"]) == ("FINISHED", "5")
    for tint, name in enumerate(names):
        for number in range(4):
            photo(tmp_path / f"truth/{'test' if number else 'train'}/{name}/{number}.png", 50 + number, tint)
    assert taxoscope.evaluate(tmp_path / "run", taxoscope.pack(tmp_path / "truth", tmp_path / "s"))["all"] == 100
