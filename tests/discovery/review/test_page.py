"""The review page, in a real browser."""

import shutil
import tarfile
from contextlib import contextmanager

import pytest
from browser import broken_words, browser_page, has_focus, launched, on_screen, tap
from helpers import ROOT, photo, small_discovery, table
from review_server import serving

import taxoscope
from taxoscope.launcher.api import export

CALTECH = ROOT.parent / "shared/data/caltech30.tar.gz"
TILES = "#content [data-id]"
FLYCATCHER, WARBLER, FINCH = "039.Least_Flycatcher", "160.Black_throated_Blue_Warbler", "goldfinch"
MISLABELLED = f"{FINCH}/1-slip.png"


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def birds(once, rank, vit_folder):
    """A run with a tree, a wrong label, one new category, and more photos of one class than a grid starts with."""

    def build(folder):
        for tint, (name, size) in enumerate({FLYCATCHER: 110, WARBLER: 30, FINCH: 30, "unlabelled": 30}.items()):
            for number in range(size):
                photo(folder / "photos" / (name if number < 8 else "unlabelled") / f"{tint}-{number}.png", number, tint)
        photo(folder / "photos" / MISLABELLED, 99, 1)
        edges = [("Aves", "Passeriformes"), ("Passeriformes", "Tyrannidae"), ("Passeriformes", "Parulidae")]
        edges += [("Tyrannidae", FLYCATCHER), ("Parulidae", WARBLER), ("Passeriformes", FINCH)]
        (folder / "tree.csv").write_text("parent,child\n" + "".join(f"{parent},{child}\n" for parent, child in edges))
        settings = small_discovery(vit_folder, classes=4) | {"train.precision": "fp32"}
        rank(taxoscope.discover, folder / "photos", folder / "run", taxonomy=folder / "tree.csv", overrides=settings)

    return once("birds", build)


@pytest.fixture(scope="module")
def lasting_server(birds, tmp_path_factory):
    with serving(shutil.copytree(birds, tmp_path_factory.mktemp("page") / "birds") / "run") as server:
        yield server


@pytest.fixture
def server(lasting_server):
    """The tests share one server, and each one's actions are undone after it."""
    yield lasting_server
    while undo := lasting_server.get("overview")["undo"]:
        lasting_server.act("undo", entry=undo["entry"])


@contextmanager
def reviewing(browser, server, view="", width=1360, height=800):
    with browser_page(browser, f"{server.address}#{view}", width, height) as page:
        page.wait_for_selector("main h2")
        yield page


def said(page, text):
    """Wait for the end of an action. Its message may have faded by then on a busy machine."""
    page.locator("body[aria-busy=false] #said", has_text=text).wait_for(state="attached")


def come_back(page):
    """Do what a browser does on a return from another tab, and wait for the page to catch up."""
    page.evaluate("() => { document.dispatchEvent(new Event('visibilitychange')); return refreshing; }")


def photos_of(server, category):
    return server.get("photos", category=category, count=1000)["photos"]


def labels(server):
    """Return the category of each photo that has been given a label in the page, by path."""
    photos = [photo for each in server.get("overview")["categories"] for photo in photos_of(server, each["name"])]
    return {p["path"]: p["category"] for p in photos if p["source"] == "user" and p["path"].startswith("unlabelled/")}


def paths(page, tiles=TILES):
    return page.locator(f"{tiles} img").evaluate_all("(images) => images.map(({ alt }) => alt)")


def pose(page, server, size):
    """Make every question one about `size` flycatchers. The server's own choice depends on the features."""

    def question(route):
        photos = [photo for photo in photos_of(server, FLYCATCHER) if photo["source"] == "model"][:size]
        categories = [{"name": name, "photos": photos_of(server, name)[-3:]} for name in (FLYCATCHER, WARBLER, FINCH)]
        route.fulfill(json=[{"kind": "group" if size > 1 else "photo", "photos": photos, "categories": categories}])

    page.route("**/questions?*", question)
    page.reload()
    page.wait_for_selector("#question")
    return paths(page)


def viewing(page, path):
    page.wait_for_function("(path) => document.querySelector('#viewer[open] #path')?.textContent === path", arg=path)


def typed(page, name):
    page.fill("#typed", name)
    page.keyboard.press("Enter")


def open_category(page, name):
    if page.is_hidden("aside"):
        tap(page.locator("#menu"))
    tap(page.locator("#tree a", has_text=name))
    page.locator("h2", has_text=name).wait_for()
    return paths(page)


def test_every_action_by_touch_on_a_narrow_screen_and_names_stay_text(browser, run, names):
    with serving(run) as server, reviewing(browser, server, width=390) as page:
        listed = open_category(page, names[0])
        confidences = {row["path"]: float(row["confidence"]) for row in table(run / "assignments.csv")}
        assert len(listed) == 20 and [confidences[p] for p in listed] == sorted(confidences[p] for p in listed)
        tap(page.locator("#content .zoom >> nth=0"))
        viewing(page, listed[0])
        assert page.inner_text(".nearest small >> nth=0") == names[0]
        page.go_back()
        page.wait_for_selector("#question")
        assert page.is_hidden("#viewer")
        page.go_forward()
        page.locator("h2", has_text=names[0]).wait_for()
        for place in (0, 1):
            tap(page.locator(TILES).nth(place))
        tap(page.locator("#move"))
        tap(page.locator("#choices button", has_text=names[2]))
        said(page, f"Put 2 photos in {names[2]}")
        assert labels(server) == dict.fromkeys(listed[:2], names[2]) and page.locator(TILES).count() == 18
        open_category(page, "novel-001")
        tap(page.locator("#split"))
        tap(page.locator("#splitter .primary"))
        typed(page, "<b>part</b>")
        said(page, "Split <b>part</b> from novel-001")
        tap(page.locator("#place"))
        typed(page, "<i>group")
        said(page, "under <i>group")
        tap(page.locator("#merge"))
        typed(page, "novel-002")
        said(page, "Merged")
        assert page.inner_text("h2").startswith("novel-002")
        for text in ("Merged", "Moved", "Split", "Put"):
            tap(page.locator("#undo"))
            said(page, f"Undone: {text}")
        assert labels(server) == {} and page.is_disabled("#undo") and page.locator("script").count() == 1


def test_a_double_click_answers_once(browser, server):
    with reviewing(browser, server, width=390) as page:
        page.click("#key-s")
        said(page, "Passed over")
        page.dispatch_event("#key-s", "click", {"detail": 2})
        page.wait_for_selector("body[aria-busy=false]")
        page.keyboard.press("z")
        said(page, "Undone")
        assert page.is_disabled("#undo")


def test_crosses_outlast_other_tabs_other_views_and_the_viewer(browser, server):
    with reviewing(browser, server) as page:
        crossed, elsewhere, viewed, *rest = pose(page, server, 6)
        page.locator(TILES).first.click()
        come_back(page)
        server.act("move", photos=[int(page.locator(TILES).nth(1).get_attribute("data-id"))], to=FINCH)
        come_back(page)
        open_category(page, FINCH)
        page.go_back()
        page.click("#question .zoom >> nth=1")
        viewing(page, viewed)
        page.keyboard.press("c")
        said(page, "Confirmed")
        page.keyboard.press("Escape")
        assert paths(page) == [crossed, *rest] and paths(page, "[aria-pressed=true]") == [crossed]
        page.click("#key-2")
        said(page, f"Put 3 photos in {WARBLER}, and kept 1 out")
    assert labels(server) == {elsewhere: FINCH, viewed: FLYCATCHER} | dict.fromkeys(rest, WARBLER)


def test_the_next_question_starts_at_its_top(browser, server):
    with reviewing(browser, server, width=390, height=660) as page:
        first = pose(page, server, 18)
        tap(page.locator("#key-1"))
        said(page, "Put 18 photos")
        assert paths(page) != first and on_screen(page, "#question h3") and not on_screen(page, "#key-1")


def test_an_answer_never_becomes_a_skip(browser, server):
    with reviewing(browser, server) as page:
        (path,) = pose(page, server, 1)
        page.click(TILES)
        viewing(page, path)
        page.keyboard.press("Escape")
        page.click("#key-3")
        said(page, f"Put 1 photo in {FINCH}")
        pose(page, server, 3)
        for tile in page.locator(TILES).all():
            tile.click()
        page.click("#key-1")
        assert page.text_content("#said").startswith("Every photo is crossed out")
    assert labels(server) == {path: FINCH} and "Put 1 photo" in server.get("overview")["undo"]["text"]


def test_names_are_found_loosely_and_enter_takes_no_partial_match(browser, server):
    def choices(text):
        page.fill("#typed", text)
        return page.locator("#choices button").all_inner_texts()

    with reviewing(browser, server, f"category={FINCH}") as page:
        page.fill("#search", "blue  black-throated")
        assert page.locator("#tree a:not(.group) .name").all_inner_texts() == [WARBLER]
        page.fill("#search", "least flycatcher")
        page.keyboard.press("Enter")
        page.locator("h2", has_text=FLYCATCHER).wait_for()
        page.click("#place")
        assert choices("Passer") == ["New group: Passer", "Passeriformes"]
        page.keyboard.press("Enter")
        said(page, f"{FLYCATCHER} under Passer")
        assert ["Passer", FLYCATCHER] in server.get("overview")["edges"]
        page.click("#merge")
        typed(page, "gold")
        assert page.is_visible("#chooser") and choices("zebra") == []
        page.click("#cancel")
        page.locator(TILES).first.click()
        page.keyboard.press("m")
        assert choices("least flycatcher") == [FLYCATCHER, "New category: least flycatcher"]
        assert choices("GOLDFINCH") == [FINCH]
        typed(page, "Black-throated Blue Warbler")
        said(page, f"Put 1 photo in {WARBLER}")
        page.keyboard.press("m")
        _, second, _ = choices("ch")
        for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        said(page, f"Put 1 photo in {second}")


def test_a_rename_may_change_only_the_case(browser, server):
    with reviewing(browser, server, f"category={FINCH}") as page:
        page.click("#rename")
        typed(page, "Goldfinch")
        said(page, "Goldfinch")
        assert page.inner_text("h2") == page.inner_text("#tree [aria-current] .name") == "Goldfinch"


def test_a_typed_category_is_offered_at_once(browser, server):
    with reviewing(browser, server) as page:
        while not page.locator(".answers button").count():
            page.keyboard.press("s")
            page.wait_for_selector("body[aria-busy=false]")
        page.click("text=Something else…")
        typed(page, "Pewee")
        said(page, "in Pewee")
        while not page.locator(".answers button").count():
            page.keyboard.press("s")
            page.wait_for_selector("body[aria-busy=false]")
        assert "Pewee" in page.locator(".answers b").all_inner_texts()
        page.click("text=Something else…")
        assert "Pewee" in page.locator("#choices button").all_inner_texts()


def test_a_doubtful_label_shows_the_evidence_against_it_until_it_is_confirmed(browser, server, birds):
    doubt = table(birds / "run/doubtful_labels.csv")[0]
    with reviewing(browser, server, "view=labels") as page:
        assert paths(page)[0] == doubt["path"] == MISLABELLED
        page.click("#content .zoom >> nth=0")
        viewing(page, MISLABELLED)
        assert f"It looks like {WARBLER}" in page.inner_text("#about")
        assert page.inner_text("#viewer-1").endswith(f"{WARBLER} {min(0.99, float(doubt['confidence'])):.0%}")
        nearest = page.locator(".nearest small").all_inner_texts()
        assert nearest[0] == WARBLER and FINCH not in nearest
        page.click("#viewer-c")
        said(page, "Confirmed")
        assert MISLABELLED not in paths(page)


def test_the_viewer_goes_on_past_the_grid_and_after_an_action(browser, server):
    listed = [photo["path"] for photo in photos_of(server, FLYCATCHER)]
    with reviewing(browser, server, f"category={FLYCATCHER}") as page:
        assert page.locator(TILES).count() == 96
        page.locator("#content .zoom").nth(95).dispatch_event("click")  # Scrolling to it would make the grid grow.
        viewing(page, listed[95])
        page.keyboard.press("ArrowRight")
        viewing(page, listed[96])
        page.click("#viewer-c")
        said(page, "Confirmed")
        assert page.inner_text("#path") == listed[97] and page.inner_text("#position") == "98 of 110"
        page.keyboard.press("m")
        typed(page, FINCH)
        said(page, f"in {FINCH}")
        page.keyboard.press("r")
        said(page, "Rejected")
        assert page.inner_text("#path") == listed[99]
        page.keyboard.press("z")
        said(page, "Undone: Rejected")
        assert page.inner_text("#path") == listed[98]
        page.keyboard.press("Escape")
        page.wait_for_selector(f"{TILES}:focus img[alt='{listed[98]}']")
    assert labels(server) == {listed[96]: FLYCATCHER, listed[97]: FINCH}


def test_redo_and_whose_answer_a_photo_has(browser, server):
    with reviewing(browser, server, "category=novel-001") as page:
        captions = page.locator("figcaption .source")
        assert all(text.endswith("% sure") for text in captions.all_inner_texts())
        page.locator(TILES).first.click()
        page.keyboard.press("c")
        said(page, "Confirmed")
        assert captions.all_inner_texts().count("your label") == 1 and page.inner_text("h2") == "novel-001 new"
        for place, answer in ((0, "The model's answer"), (-1, "Your label")):
            page.locator(TILES).nth(place).press("Enter")
            viewing(page, paths(page)[place])
            assert page.inner_text("#about .source").startswith(answer)
            page.keyboard.press("Escape")
            page.evaluate("() => new Promise(requestAnimationFrame)")  # The closing viewer moves the focus by then.
        for keys in ("Control+Shift+Z", "Control+y", None):
            page.keyboard.press("Control+z")
            said(page, "Undone")
            assert not labels(server) and page.get_attribute("#redo", "title").startswith("Redo: Confirmed")
            page.keyboard.press(keys) if keys else page.click("#redo")
            said(page, "Redone")
            assert len(labels(server)) == 1 and page.is_disabled("#redo")


def test_a_stale_tab_changes_nothing(browser, server):
    first, second, third = photos_of(server, FLYCATCHER)[:3]
    with reviewing(browser, server, f"category={FLYCATCHER}") as page:
        page.locator(TILES).first.click()
        page.keyboard.press("m")
        server.act("move", photos=[first["id"]], to=FINCH)
        come_back(page)  # The page behind the dialog catches up, but the dialog is about what it showed before.
        typed(page, WARBLER)
        page.wait_for_selector("body[aria-busy=false] #said.failed", state="attached")
        server.act("move", photos=[second["id"]], to=FINCH)
        page.click("#undo")
        page.wait_for_selector("body[aria-busy=false] #said.failed", state="attached")
        page.click("#views >> text=Questions")
        pose(page, server, 3)
        server.act("move", photos=[third["id"]], to=FINCH)
        page.click("#key-2")
        page.wait_for_selector("body[aria-busy=false] #said.failed", state="attached")
    assert labels(server) == {photo["path"]: FINCH for photo in (first, second, third)}


def test_a_split_keeps_a_correction_made_in_its_dialog(browser, server):
    leaving = "#splitter .pair > :last-child"
    with reviewing(browser, server, "category=novel-001") as page:
        page.click("#split")
        page.click(f"{leaving} [data-id] >> nth=0")
        _, rejected, *rest = paths(page, leaving)
        staying = paths(page, "#splitter .pair > :first-child")
        page.click(f"{leaving} .zoom >> nth=1")
        viewing(page, rejected)
        page.keyboard.press("r")
        said(page, "Rejected")
        page.click("#close")
        page.click("#splitter .primary")
        page.click("#cancel")
        page.click("#splitter .primary")
        typed(page, "part")
        said(page, "Split part")
    assert labels(server) == dict.fromkeys(staying, "novel-001") | dict.fromkeys(rest, "part")


def test_a_narrow_screen_hides_and_breaks_nothing(browser, server):
    with reviewing(browser, server, "view=doubtful", 320, 600) as page:
        page.keyboard.press("a")
        assert all(on_screen(page, f"#{name}") for name in ("bar", "selected", "clear", "menu", "redo", "update"))
        tap(page.locator("#menu"))
        assert broken_words(page) == []
        open_category(page, WARBLER)
        assert broken_words(page) == []
        page.go_back()
        page.locator("h2", has_text="Doubtful photos").wait_for()
        picture, caption = (page.locator(f"#content {part}").first.bounding_box() for part in ("img", "figcaption"))
        assert caption["y"] >= picture["y"] + picture["height"] - 1 and broken_words(page) == []
        tap(page.locator("#content .zoom >> nth=0"))
        page.wait_for_selector(".nearest img")
        assert broken_words(page) == []


@pytest.mark.parametrize("width", [1360, 390])
def test_the_focus_is_never_lost(browser, server, width):
    with reviewing(browser, server, width=width) as page:
        page.press("#key-s", "Enter")
        said(page, "Passed over")
        assert has_focus(page, "#question h3")
        if width < 760:
            page.press("#menu", "Enter")
        page.fill("#search", "gold")
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        page.locator("h2", has_text=FINCH).wait_for()
        assert has_focus(page, "h2" if width < 760 else "#tree [aria-current]")
        for key in ("ArrowRight", "ArrowRight", "Space"):
            page.keyboard.press(key)
        following = paths(page)[2]
        page.press("#confirm", "Enter")
        said(page, "Confirmed")
        assert paths(page, f"{TILES}:focus") == [following]
        page.press("#rename", "Enter")
        typed(page, "siskin")
        said(page, "siskin")
        assert has_focus(page, "#rename")


def test_every_move_of_an_update_is_listed(browser, server):
    flows = [{"from": f"kind {number}", "to": FINCH, "photos": 1} for number in range(40)]
    changes = {"photos": 40, "flows": flows, "appeared": [], "gone": []}
    with reviewing(browser, server, "view=changed", 390) as page:
        page.route("**/overview?*", lambda route: route.fulfill(json=server.get("overview") | {"changes": changes}))
        come_back(page)
        assert page.locator("#flows li").all_inner_texts() == [f"1 photo: kind {n} → {FINCH}" for n in range(40)]
        assert on_screen(page, "#flows")


def test_an_update_stays_in_view_offers_the_remedy_and_says_what_moved(browser, birds, tmp_path):
    shutil.copytree(birds, tmp_path, dirs_exist_ok=True)
    (tmp_path / "photos/unlabelled/broken.png").write_bytes(b"not a picture")
    photo(tmp_path / "photos/unlabelled/added.png", 200, 2)
    with serving(tmp_path / "run") as server, reviewing(browser, server, f"category={FLYCATCHER}", 390) as page:
        page.locator(TILES).nth(60).scroll_into_view_if_needed()
        tap(page.locator("#update"))
        page.wait_for_selector("#progress > *")
        assert on_screen(page, "#progress")
        page.wait_for_selector("#progress .failed")
        assert on_screen(page, "#progress") and "broken.png" in page.inner_text("#progress")
        tap(page.locator("text=Update without the unreadable photos"))
        page.locator("h2", has_text="Changed by the update").wait_for()
        assert "Round 2 moved" in page.inner_text("#progress") and on_screen(page, "#progress")
        assert "newly added" in page.inner_text("figure:has([alt='unlabelled/added.png'])")


@pytest.mark.skipif(not CALTECH.exists(), reason="needs the Caltech-101 photos in ../shared")
def test_a_second_round_on_real_photos_by_keyboard_and_mouse(browser, discover, tmp_path):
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
    with serving(run) as server, reviewing(browser, server) as page:
        listed = open_category(page, "novel-001")
        page.click("#rename")
        typed(page, "found")
        said(page, "found")
        assert page.inner_text("h2").startswith("found") and paths(page) == listed
        listed = open_category(page, "dolphin")
        for key in ("ArrowRight", "Space", "Shift+ArrowRight", "m"):
            page.keyboard.press(key)
        typed(page, "AIRPLANES")
        said(page, "Put 2 photos in airplanes")
        page.locator(TILES).first.click()
        page.keyboard.press("r")
        said(page, "Rejected 1 photo")
        before = {
            p["path"]: p["category"] for c in server.get("overview")["categories"] for p in photos_of(server, c["name"])
        }
        page.click("#update")
        page.locator("h2", has_text="Changed by the update").wait_for()
        moved = paths(page)
        assert page.inner_text("#update") == "Update" and moved
        assert page.locator("figcaption > :last-child").all_inner_texts() == [f"was {before[path]}" for path in moved]
        page.locator(TILES).first.press("Enter")
        viewing(page, moved[0])
        assert f"was {before[moved[0]]}" in page.inner_text("#about")
        export(run, tmp_path / "sorted", format="folders")
        for text in ("Rejected", "Put"):
            page.keyboard.press("z")
            said(page, f"Undone: {text}")
        assert page.is_hidden("#viewer") and "round 1" in page.inner_text("#summary")
    folders = {f"unlabelled/{link.name}": link.parent.name for link in (tmp_path / "sorted").glob("*/*.jpg")}
    assert [folders[path] for path in listed[:2]] == ["airplanes"] * 2 and folders[listed[2]] != "dolphin"
    assert "found" in folders.values() and len(folders) == 120
