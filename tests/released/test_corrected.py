"""Every release's corrections still count. `store_corrected.py` made the archives, and says what the person did."""

import json
import tarfile
from pathlib import Path

import pytest
from helpers import table

import taxoscope
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun

IN_TABLES = {"0-5.png": "egret", "1-8.png": "heron"}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("corrected-*.tar.xz")), ids=lambda path: path.name)
def had_page(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param.name != "corrected-1.tar.xz"


def by_name(rows, column="category"):
    return {Path(row["path"]).name: row[column] for row in rows if "unlabelled" in row["path"]}


def by_user(rows):
    return by_name(row for row in rows if row["source"] == "user")


def test_reading_changes_no_file_and_gives_the_stored_answers_and_scores(had_page):
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    before, issued = files(), by_name(table(Path("run/assignments.csv")))
    api.export("run", "coco.json", format="coco", photos="photos")
    coco = json.loads(Path("coco.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    rows = [one | {"path": one["id"], "category": names[one["category_id"]]} for one in coco["annotations"]]
    assert by_user(rows) == IN_TABLES | ({"0-7.png": "stork"} if had_page else {})
    assert by_name(rows) == issued | by_user(rows)
    for run in ("run", "run/rounds/1"):
        assert taxoscope.evaluate(run)["all"] == json.loads(Path(run, "results.json").read_text())["all"] == 100
    first = by_name(table(Path("run/rounds/1/assignments.csv"))) | {"0-5.png": "heron"}
    assert by_name(taxoscope.load("run/rounds/1").predict("photos")) == first
    assert files() == before


def test_the_next_rounds_keep_every_correction_and_name(had_page, capsys):
    before = by_name(table(Path("run/assignments.csv")))
    Path("photos/train/unlabelled/more").mkdir()
    Path("photos/train/unlabelled/0-5.png").rename("photos/train/unlabelled/more/0-5.png")
    for said in ("new round", "already finished"):
        taxoscope.discover("photos", "run", overrides={"train.steps": 0, "classes": "auto"})
        rows = table(Path("run/assignments.csv"))
        assert (
            by_user(rows) == IN_TABLES | ({"0-7.png": "stork"} if had_page else {}) and said in capsys.readouterr().err
        )
        assert [by_name(rows)[f"{tint}-0.png"] for tint in (2, 3)] == [before[f"{tint}-0.png"] for tint in (2, 3)]
    if had_page:
        assert by_name(rows, "parent")["2-0.png"] == "waders" and by_name(rows)["1-6.png"] != "egret"
    assert {row["unfamiliar"] for row in rows} <= {"true", "false"}


def test_everything_can_be_undone(had_page):
    page = ReviewSession(DiscoveryRun(Path("run")), "photos")
    first = by_name(table(Path("run/rounds/1/assignments.csv"))) | {"0-5.png": "heron"}
    while page.current.said.done:
        page.act(page.stamp, lambda current, _: actions.undo(current, current.said.done[-1]))
    rows = table(Path("run/assignments.csv"))
    assert by_name(rows) == first and not by_user(rows)
    assert {row["unfamiliar"] == "" for row in rows} == {not had_page}
