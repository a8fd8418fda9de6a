"""The report, in a real browser."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from browser import browser_page
from forked import forked
from helpers import unsorted_photos

PAINTED = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"
ORANGE = """() => {
  const canvas = document.getElementById("points");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 === 0 && red === 0xb4 && data[at + 1] === 0x48 && data[at + 3] === 255).length;
}"""


@contextmanager
def opened(report, width):
    with browser_page(report.as_uri(), width, offline=True) as page:
        yield page
        assert page.evaluate("[...document.querySelectorAll('main img')].every((image) => image.naturalWidth > 0)")
        assert {canvas.evaluate(PAINTED) for canvas in page.locator("canvas").all()} == {True}


@pytest.mark.parametrize("width", [1360, 390])
def test_names_stay_text_and_the_controls_work(discovered, names, width):
    with opened(discovered / "run/report.html", width) as page:
        assert page.locator("article").count() == 5 and page.locator("script").count() == 2
        for name in names:
            page.fill("#search", name)
            assert page.locator("article:visible h3").inner_text().startswith(name)
        page.fill("#search", "")
        page.select_option("#kind", "new")
        assert [title.split()[0] for title in page.locator("article:visible h3").all_inner_texts()] == [
            "novel-001",
            "novel-002",
        ]
        before = page.evaluate("document.getElementById('points').toDataURL()")
        page.select_option("#level", index=1)
        assert page.evaluate("document.getElementById('points').toDataURL()") != before
        assert "The estimate is 5" in page.locator("#count").inner_text() and not page.locator("#scores").count()


@pytest.mark.parametrize("width", [1360, 390])
def test_photos_open_and_back_restores_the_view(discovered, width):
    def orange():
        return page.evaluate(ORANGE)

    with opened(discovered / "run/report.html", width) as page:
        assert page.inner_text("h1") == "photos" and "categories are likely" in page.inner_text("header")
        assert page.inner_text("#next-step pre >> nth=0") == f"taxoscope review {discovered / 'run'}"
        first, second = (image.get_attribute("alt") for image in page.locator("article img").all()[:2])
        page.locator("article button").first.press("Enter")
        assert page.inner_text("#path") == first and page.locator("#large").bounding_box()["width"] > 300
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#path") == second
        page.tap("#close")
        page.select_option("#kind", "new")
        page.fill("#search", "002")
        plain = orange()
        page.tap("article:visible h3 a")
        assert orange() > plain + 10
        page.evaluate("document.querySelector('.tree').open = true")
        page.tap(".tree a:not(.new) >> nth=0")
        assert page.locator("article:visible").count() == 5 and page.input_value("#search") == ""
        page.go_back()
        page.go_back()
        page.wait_for_function("() => document.getElementById('picked').value === ''")
        assert page.locator("article:visible").count() == 1 and page.input_value("#search") == "002"
        assert orange() == plain


def test_a_category_of_two_kinds_is_called_mixed_and_its_place_a_suggestion(discover, tmp_path):
    unsorted_photos(tmp_path / "photos")
    (tmp_path / "tree.csv").write_text("parent,child\nall,birds\nall,fish\nbirds,heron\nbirds,egret\nbirds,crane\n")
    discover(settings={"classes": 4, "train.precision": "fp32"}, taxonomy=tmp_path / "tree.csv")
    with opened(tmp_path / "run/report.html", 1360) as page:
        (mixed,) = [card for card in page.locator("article").all_inner_texts() if "may be mixed" in card]
        assert "40 photos" in mixed and "sure" not in mixed
        assert re.search(r"Suggested place: birds, \d\d% likely", page.inner_text("[data-kind=new]"))


def test_a_scored_run_shows_its_scores(one_rank, tmp_path):
    run = shutil.copytree(one_rank, tmp_path / "run")
    forked("report", run)
    with opened(run / "report.html", 1360) as page:
        shown = page.locator("#scores dd").first.inner_text()
        assert shown == f"{json.loads((run / 'results.json').read_text())['all']:.1f}"
        assert page.locator(".heat").count() == 3


def test_names_stay_text_in_plots(discovered, names, tmp_path, monkeypatch):
    from matplotlib.backends.backend_agg import RendererAgg

    from taxoscope.records.run import Run
    from taxoscope.trainer.tracking.figures import draw_all

    drawn = set()
    monkeypatch.setattr(RendererAgg, "draw_text", lambda _, gc, x, y, text, *a, ismath, **k: drawn.add((text, ismath)))
    draw_all(Run(discovered / "run").tallies(), tmp_path)
    assert {(name, False) for name in names} <= drawn and (tmp_path / "confusion.png").exists()
