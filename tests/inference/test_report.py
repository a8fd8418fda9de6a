"""The report, in a real browser."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from browser import broken_words, browser_page, has_focus, launched, tap
from forked import forked
from helpers import unsorted_photos

from taxoscope.inference.report.charts import count_curve

PAINTED = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"
BACKGROUNDS = "(swatches) => swatches.map((swatch) => getComputedStyle(swatch).backgroundColor)"
ORANGE = """() => {
  const canvas = document.getElementById("points");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((red, at) => at % 4 === 0 && red === 0xb4 && data[at + 1] === 0x48 && data[at + 3] === 255).length;
}"""


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@contextmanager
def opened(browser, report, width, **options):
    with browser_page(browser, report.as_uri(), width, **options) as page:
        yield page
        assert page.evaluate("[...document.querySelectorAll('main img')].every((image) => image.naturalWidth > 0)")
        assert {canvas.evaluate(PAINTED) for canvas in page.locator("canvas").all()} == {True}


def names_outside_the_tree(page):
    """Return the names that a chart of look-alikes shows and the tree does not."""
    heats = [heat for heat in json.loads(page.text_content("#data"))["heats"] if heat["unit"] == "similarity"]
    shown = {name for heat in heats for name in (*heat["rows"], *heat["columns"])}
    return shown - set(page.locator(".tree .name").all_text_contents())


@pytest.mark.parametrize("width", [1360, 390])
def test_names_stay_text_and_the_controls_work(browser, discovered, names, width):
    with opened(browser, discovered / "run/report.html", width) as page:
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
        assert "This run found 5" in page.locator("#count").inner_text() and not page.locator("#scores").count()


@pytest.mark.parametrize("width", [1360, 390])
def test_photos_open_and_back_restores_the_view(browser, discovered, width):
    def orange():
        return page.evaluate(ORANGE)

    with opened(browser, discovered / "run/report.html", width) as page:
        assert page.inner_text("h1") == "photos" and "categories are likely" in page.inner_text("header")
        assert page.inner_text("#next-step pre >> nth=0") == "taxoscope review run"
        assert str(discovered) not in page.content()
        first, second = (image.get_attribute("alt") for image in page.locator("article img").all()[:2])
        page.locator("article button").first.press("Enter")
        assert page.inner_text("#path") == first and page.locator("#large").bounding_box()["width"] > 300
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#path") == second
        tap(page.locator("#close"))
        page.select_option("#kind", "new")
        page.fill("#search", "002")
        plain = orange()
        tap(page.locator("article:visible h3 a"))
        assert orange() > plain + 10 and has_focus(page, "#map") and "novel-002" in page.inner_text("#shapes")
        page.evaluate("document.querySelector('.tree').open = true")
        tap(page.locator(".tree a:not(.new) >> nth=0"))
        assert page.locator("article:visible").count() == 5 and page.input_value("#search") == ""
        assert has_focus(page, "article.picked")
        page.go_back()
        page.go_back()
        page.wait_for_function("() => document.getElementById('picked').value === ''")
        assert page.locator("article:visible").count() == 1 and page.input_value("#search") == "002"
        assert orange() == plain


def test_a_category_of_two_kinds_is_called_mixed_and_its_place_a_suggestion(browser, discover, tmp_path):
    known = ("039.Least_Flycatcher", "160.Black_throated_Blue_Warbler_in_its_first_winter", "crane")
    unsorted_photos(tmp_path / "photos", known)
    edges = ["all,birds", "all,fish", *(f"birds,{name}" for name in known)]
    (tmp_path / "tree.csv").write_text("\n".join(["parent,child", *edges]))
    discover(settings={"classes": 4, "train.precision": "fp32"}, taxonomy=tmp_path / "tree.csv")
    with opened(browser, tmp_path / "run/report.html", 320) as page:
        (mixed,) = [card for card in page.locator("article").all_inner_texts() if "may be mixed" in card]
        assert "40 photos · may hold two kinds\n" in mixed
        assert re.search(r"Suggested place: birds, \d\d% likely", page.inner_text("[data-kind=new]"))
        tap(page.locator(".tree > summary"))
        assert broken_words(page) == [] and names_outside_the_tree(page) == set()
        page.fill("#search", "least flycatcher")
        assert page.locator("article:visible h3 > span").all_inner_texts() == [known[0]]


def test_each_chart_can_be_read_alone(browser, discovered):
    with opened(browser, discovered / "run/report.html", 1360, color_scheme="dark") as page:
        assert page.locator("#colours > span").count() == 5 and "known" in page.inner_text(".tree .legend")
        page.select_option("#level", "Known or new")
        assert page.locator("#shapes > span").all_inner_texts() == ["in a known class", "in a new category"]
        known, new = page.locator("#shapes i").evaluate_all(BACKGROUNDS)
        assert known != new and page.locator(".tree .legend i").evaluate_all(BACKGROUNDS) == [known, new]
        assert "dark" not in page.inner_text("main") and names_outside_the_tree(page) == set()
        assert page.locator(".heat .scale i[style*=gradient]").count() == page.locator(".heat").count() > 0


def test_the_count_chart_marks_what_was_found_and_explains_a_higher_peak(browser, discovered, tmp_path):
    run = shutil.copytree(discovered / "run", tmp_path / "run")
    curve = [[4, 0.02], [5, 0.1], [6, 0.25], [7, 0.4], [8, 0.2], [9, 0.03]]
    results = json.loads((run / "results.json").read_text())
    results["estimate"] |= {"range": [5, 8], "curve": curve}
    (run / "results.json").write_text(json.dumps(results))
    forked("report", run)
    with opened(browser, run / "report.html", 390) as page:
        text = " ".join(page.inner_text("#count").split())
        assert "found 5 categories" in text and "likely 5 to 8, and most likely 7. That is more than were found" in text
        assert page.locator(".bars div:has(.used)").inner_text() == "5"
        assert page.locator(".bars div:has(b)").inner_text().split() == ["40%", "7"]


def test_a_count_that_was_told_has_a_bar_even_outside_the_curve():
    curve = count_curve({"range": [4, 5], "curve": [[3, 0.04], [4, 0.6], [5, 0.36]]}, 40)
    assert [(bar["count"], bar["named"]) for bar in curve["bars"] if bar["kind"] == "used"] == [(40, True)]


def test_a_scored_run_shows_its_scores(browser, one_rank, tmp_path):
    run = shutil.copytree(one_rank, tmp_path / "run")
    forked("report", run)
    with opened(browser, run / "report.html", 1360) as page:
        shown = page.locator("#scores dd").first.inner_text()
        assert shown == f"{json.loads((run / 'results.json').read_text())['all']:.1f}"
        assert page.locator(".heat").count() == 3 and names_outside_the_tree(page) == set()


def test_names_stay_text_in_plots(discovered, names, tmp_path, monkeypatch):
    from matplotlib.backends.backend_agg import RendererAgg

    from taxoscope.records.run import Run
    from taxoscope.trainer.tracking.figures import draw_all

    drawn = set()
    monkeypatch.setattr(RendererAgg, "draw_text", lambda _, gc, x, y, text, *a, ismath, **k: drawn.add((text, ismath)))
    draw_all(Run(discovered / "run").tallies(), tmp_path)
    assert {(name, False) for name in names} <= drawn and (tmp_path / "confusion.png").exists()
