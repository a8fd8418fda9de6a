"""The review page, in a real browser."""

import json
import tarfile

import pytest
from browser import browser_page
from helpers import ROOT, table
from review_server import serving

from taxoscope.launcher.api import export

CALTECH = ROOT.parent / "shared/data/caltech30.tar.gz"
TILES = "#content [data-id]"


def said(page, text):
    page.locator("#said", has_text=text).wait_for()


def typed(page, name):
    page.fill("#typed", name)
    page.keyboard.press("Enter")


def open_category(page, name):
    if page.is_visible("#menu"):
        page.tap("#menu")
    page.locator("#tree a", has_text=name).tap()
    page.locator("h2", has_text=name).wait_for()
    return [tile.get_attribute("alt") for tile in page.locator(f"{TILES} img").all()]


def labels(run):
    return {row["path"]: row["label"] for row in table(run / "edits.csv")}


def test_every_action_by_touch_on_a_narrow_screen_and_names_stay_text(run, names):
    with serving(run) as server, browser_page(server.address, 390) as page:
        page.wait_for_selector("#question")
        paths = open_category(page, names[0])
        confidences = {row["path"]: float(row["confidence"]) for row in table(run / "assignments.csv")}
        assert len(paths) == 20 and [confidences[path] for path in paths] == sorted(confidences[path] for path in paths)
        page.tap("#content .zoom >> nth=0")
        page.wait_for_selector(".nearest img")
        assert page.inner_text("#path") == paths[0] and page.inner_text(".nearest small >> nth=0") == names[0]
        page.go_back()
        page.wait_for_selector("#viewer", state="hidden")
        page.go_forward()
        page.locator("h2", has_text=names[0]).wait_for()
        for place in (0, 1):
            page.locator(TILES).nth(place).tap(position={"x": 10, "y": 60})
        page.tap("#move")
        page.locator("#choices button", has_text=names[2]).tap()
        said(page, f"Put 2 photos in {names[2]}")
        assert labels(run) == dict.fromkeys(paths[:2], names[2]) and page.locator(TILES).count() == 18
        open_category(page, "novel-001")
        page.tap("text=Split…")
        page.tap("#splitter .primary")
        typed(page, "<b>part</b>")
        said(page, "Split <b>part</b> from novel-001")
        page.tap("text=Move in the tree…")
        typed(page, "<i>group")
        said(page, "under <i>group")
        page.tap("text=Merge into…")
        typed(page, "novel-002")
        page.locator("h2", has_text="novel-002").wait_for()
        for text in ("Merged", "Moved", "Split", "Put"):
            page.tap("#undo")
            said(page, f"Undone: {text}")
        assert labels(run) == {} and page.is_disabled("#undo") and page.locator("script").count() == 1


def test_an_answer_labels_a_group_and_keeps_out_what_was_tapped(run):
    with serving(run) as server, browser_page(server.address, 390) as page:
        page.click("#key-s", click_count=2, delay=500)
        page.wait_for_selector("body[aria-busy=false]")
        assert len(list(run.glob(".history/*"))) == 1  # and the second click did nothing
        assert not page.locator("dialog[open], [aria-pressed=true]").count()
        while "group" not in page.inner_text("#question h3"):
            before = page.inner_html("#question")
            page.keyboard.press("s")
            page.wait_for_function("(old) => document.getElementById('question').innerHTML !== old", arg=before)
            page.wait_for_selector("body[aria-busy=false]")
        odd, *fitting = [tile.get_attribute("alt") for tile in page.locator(f"{TILES} img").all()]
        page.locator(TILES).first.tap(position={"x": 10, "y": 60})
        page.wait_for_function("() => document.querySelector('#question .tile img').naturalWidth")
        name = page.inner_text("#key-1 b")
        page.tap("#key-1")
        said(page, f"in {name}, and kept 1 out")
    rows = {row["path"]: row for row in table(run / "edits.csv")}
    assert {rows[path]["label"].removeprefix("'") for path in fitting} == {name}
    assert (rows[odd]["label"], json.loads(rows[odd]["rejected"])) == ("", [name])


@pytest.mark.skipif(not CALTECH.exists(), reason="needs the Caltech-101 photos in ../shared")
def test_a_second_round_on_real_photos_by_keyboard_and_mouse(discover, tmp_path, capsys):
    """The backbone is the tests' tiny one, so its categories are poor, and the corrections must overrule it."""
    with tarfile.open(CALTECH) as archive:
        for member in archive:
            *_, kind, name = ["", *member.name.split("/")]
            number = int("0" + "".join(filter(str.isdecimal, name)))
            if member.isfile() and kind in ("airplanes", "dolphin", "sunflower", "ketch") and 0 < number <= 30:
                folder = kind if kind in ("airplanes", "dolphin") and number <= 8 else "unlabelled"
                (file := tmp_path / "photos" / folder / f"{kind}-{name}").parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    discover(settings={"classes": 4, "train.precision": "fp32"})
    run = tmp_path / "run"
    with serving(run) as server, browser_page(server.address, 1360) as page:
        page.wait_for_selector("#question")
        page.keyboard.press("s")
        said(page, "Passed over")
        paths = open_category(page, "novel-001")
        page.click("text=Name…")
        typed(page, "found")
        page.locator("h2", has_text="found").wait_for()
        assert page.locator(TILES).count() == len(paths)
        paths = open_category(page, "dolphin")
        for key in ("ArrowRight", "Space", "Shift+ArrowRight", "m"):
            page.keyboard.press(key)
        typed(page, "AIRP")
        said(page, "Put 2 photos in airplanes")
        page.locator(TILES).first.click()
        page.keyboard.press("r")
        said(page, "Rejected 1 photo")
        page.click("#views >> text=Questions")
        page.wait_for_selector("#question")
        page.keyboard.press("2")
        page.wait_for_function("() => !document.getElementById('undo').title.includes('Rejected')")
        page.wait_for_selector("body[aria-busy=false]")
        page.keyboard.press("z")
        said(page, "Undone")
        export(run, tmp_path / "sorted", format="folders")
        assert "corrections that no round has used" in capsys.readouterr().err
        assert (tmp_path / "sorted/airplanes" / paths[0].partition("/")[2]).exists()
        page.click("#update")
        page.wait_for_selector("progress")
        page.locator("#progress", has_text="Round 2 moved").wait_for()
        page.locator("h2", has_text="Changed by the update").wait_for()
        assert page.inner_text("#update") == "Update"
    export(run, tmp_path / "sorted", format="folders")
    folders = {f"unlabelled/{link.name}": link.parent.name for link in (tmp_path / "sorted").glob("*/*.jpg")}
    assert [folders[path] for path in paths[:2]] == ["airplanes"] * 2 and folders[paths[2]] != "dolphin"
    assert "found" in folders.values() and len(folders) == 120 and "corrections" not in capsys.readouterr().err
