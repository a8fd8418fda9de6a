"""Naming and correcting: what one round of `discover` hands to the next."""

import csv
import json

import pytest
from forked import Launch
from helpers import categories, photo, small_discovery, table, unsorted_photos

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.sources.tables import write_table
from taxoscope.data.taxonomy import Taxonomy

TREE = "parent,child\nbirds,pale\nbirds,crane\npale,heron\npale,egret\n"


def edited(path, rows, changes):
    cells = [(row | {"category": changes.get(name, row["category"])}).values() for name, row in rows.items()]
    write_table(path, list(next(iter(rows.values()))), cells)
    return path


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
    (tmp_path / "tree.csv").write_text(TREE)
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


def test_a_class_named_by_folder_keeps_its_place_in_a_given_tree(discover, rank, tmp_path):
    unsorted_photos(tmp_path / "photos")
    (tree := tmp_path / "tree.csv").write_text(TREE)
    parent = discover(taxonomy=tree)["unlabelled/4-0.png"]["parent"]
    (tmp_path / "photos/ibis").mkdir()
    (tmp_path / "photos/unlabelled/4-0.png").rename(tmp_path / "photos/ibis/4-0.png")
    rows = discover(taxonomy=tree)
    assert (rows["unlabelled/4-1.png"]["category"], rows["unlabelled/4-1.png"]["parent"]) == ("ibis", parent)
    assert discover(taxonomy=tree) == rows and "already finished" in rank.said


def test_a_category_is_named_when_the_photos_are_shards(discover, tmp_path):
    tints = unsorted_photos(tmp_path / "photos")
    taxoscope.pack(tmp_path / "photos", tmp_path / "shards")
    rows = discover("shards", labels=edited(tmp_path / "e.csv", discover("shards"), {"unlabelled/3-0.png": "stork"}))
    assert rows.keys() == tints.keys() and categories(rows, tints)[3] == ["stork"]


def test_a_photo_moved_into_a_new_category_does_not_take_its_id_away(discover, tmp_path):
    tints, moved = unsorted_photos(tmp_path / "photos"), "unlabelled/0-9.png"
    names = categories(first := discover(), tints)
    rows = discover(labels=edited(tmp_path / "e.csv", first, {moved: names[3][0]}))
    del tints[moved]
    assert categories(rows, tints) == names and rows[moved]["category"] == names[3][0]


def test_corrected_doubts_change_only_their_own_rows(discover, tmp_path):
    tints = unsorted_photos(tmp_path / "photos", novel=0)
    photo(tmp_path / "photos/heron/misfiled.png", 99, tint=1)
    discover()
    doubts = tmp_path / "run/doubtful_labels.csv"
    doubts.write_text(doubts.read_text().replace(",heron,", ",egret,"))
    assert categories(discover(labels=doubts), tints | {"heron/misfiled.png": 1}) == [["heron"], ["egret"], ["crane"]]
    assert [row["path"] for row in table(tmp_path / "run/edits.csv")] == ["heron/misfiled.png"]


def test_a_wrong_setting_leaves_the_finished_round_in_place(discover, tmp_path):
    unsorted_photos(tmp_path / "photos")
    discover()
    for settings in ({"model.backbone": "resnet18"}, {"model.backbone": "./absent"}, {"method.name": "tida"}):
        with pytest.raises(TaxoscopeError, match=next(iter(settings.values()))):
            discover(settings=settings)
    assert len(taxoscope.load(tmp_path / "run").categories) == 5 and not (tmp_path / "run/rounds").exists()


def test_a_table_passed_back_keeps_the_tree_and_the_settings(discover, rank, tmp_path):
    unsorted_photos(tmp_path / "photos")
    (tree := tmp_path / "tree.csv").write_text(TREE)
    first = discover(taxonomy=tree, settings={"classes": 5})
    photo(tmp_path / "photos/ibis/new.png", 99, tint=4)
    rows = discover(labels=edited(tmp_path / "e.csv", first, {"unlabelled/3-0.png": "stork"}))
    assert rows["ibis/new.png"]["parent"] == "birds" and "the tree lacks 'ibis'" in rank.said
    assert rows["heron/0-0.png"]["parent"] == "pale" and f"before: --taxonomy {tree} " in rank.said
    assert json.loads((tmp_path / "run/results.json").read_text())["estimate"]["used"] is False
    assert discover(labels=tmp_path / "e.csv") == rows and "already finished" in rank.said
    assert discover() == rows and "already finished" in rank.said


def test_the_first_rank_packs_and_decides_and_every_rank_gets_the_results(vit_folder, tmp_path):
    unsorted_photos(tmp_path / "photos", labelled=3, unlabelled=5)
    run = tmp_path / "run"
    prelude = f"""
import io, json, taxoscope
from taxoscope.processes import leave
from taxoscope.discovery import rounds

# As on NFS, the second rank does not see what the first has made until it lists the folder, and never results.json.
hidden, scandir = {{"results.json", ".photos", "survey.npz"}} if RANK else set(), os.scandir
def listing(path="."):
    if str(path) == "{run}":
        hidden.difference_update(set(os.listdir(path)) - {{"results.json"}})
    return scandir(path)
def unless_hidden(call):
    def look(path, *rest, **options):
        if hidden & set(str(path).split("/")):
            raise FileNotFoundError(2, "No such file or directory", str(path))
        return call(path, *rest, **options)
    return look
os.scandir, os.stat, io.open = listing, unless_hidden(os.stat), unless_hidden(io.open)
if RANK:
    del rounds.write_folder

found = [taxoscope.discover("{tmp_path}/photos", "{run}", overrides={small_discovery(vit_folder)}) for _ in range(2)]
open(f"{tmp_path}/{{RANK}}.json", "w").write(json.dumps(found))
leave(0)
"""
    with Launch(count=2, prelude=prelude) as launch:
        statuses, said = launch.wait_for_all()
        assert statuses == [0, 0] and said.count("already finished") == 1, said
    results = json.loads((run / "results.json").read_text())
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [[results] * 2] * 2


@pytest.mark.parametrize(("stop", "status", "message"), [(0, 2, "Every photo in"), (1, 75, "Stopped before training")])
def test_every_rank_gets_what_ended_the_packing(tmp_path, stop, status, message):
    photo(tmp_path / "photos/heron/1.png", 1, 0)
    prelude = "import signal, taxoscope.discovery.rounds as rounds\nrounds._plan = lambda *_: signal.raise_signal(15)"
    with Launch("discover", tmp_path / "photos", "--run", tmp_path / "run", count=2, prelude=prelude * stop) as launch:
        statuses, said = launch.wait_for_all()
    assert statuses == [status] * 2 and said.count(message) == 1 and "Traceback" not in said, said
