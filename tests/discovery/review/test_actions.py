"""The page's actions, their store, and the rounds that use them."""

import shutil

import pytest
from helpers import table
from stand_in import edit

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.discovery.review import actions, views
from taxoscope.discovery.review.questions import next_questions, subject_of
from taxoscope.discovery.review.routes import Action, _decide
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun
from taxoscope.storage import locked


def opened(run, photos=None):
    return ReviewSession(DiscoveryRun(run), photos)


def do(page, kind, stamp=None, **details):
    action = Action(kind=kind, stamp=stamp or page.stamp, **details)
    return page.act(action.stamp, lambda *answers: _decide(action, *answers))


def undo(page):
    return do(page, "undo", entry=views.overview(page)["undo"]["entry"])


def shown(page):
    return {row["path"]: row["category"] for row in page.current.rows()}


def by_user(page):
    return {row["path"] for row in page.current.rows() if row["source"] == "user" and "unlabelled" in row["path"]}


def answers(page):
    return [{key: cell for key, cell in row.items() if key != "id"} for row in page.current.rows()]


def ids(page, tint, numbers):
    return [page.current.paths.index(f"unlabelled/{tint}-{number}.png") for number in numbers]


def of_tint(found, tint):
    return {category for path, category in found.items() if f"/{tint}-" in path}


def next_round(discover, page, **settings):
    rows = discover(settings={"train.precision": "fp32", **settings})
    rows = {path.removeprefix("'"): row | {"category": row["category"].removeprefix("'")} for path, row in rows.items()}
    page.refresh()
    assert shown(page) == {path: row["category"] for path, row in rows.items()} and page.current.pending == 0
    return rows


def test_naming_merging_and_moving_label_no_photo_and_last(run, names, discover):
    page = opened(run)
    first, (third,), (fourth,) = answers(page), of_tint(shown(page), 3), of_tint(shown(page), 4)
    do(page, "rename", names=[third], to=" =ibis ")
    do(page, "rename", names=[names[0]], to="heron")
    do(page, "rename", names=["heron"], to="Heron")
    do(page, "rename", names=[fourth], to="=IBIS")
    do(page, "place", names=["=ibis"], to="waders")
    do(page, "reject", photos=ids(page, 1, [7]))
    expected = [{"Heron"}, {"=ibis"}, {"=ibis"}]
    assert [of_tint(shown(page), tint) for tint in (0, 3, 4)] == expected and not by_user(page)
    predicted = taxoscope.load(run).predict(run.parent / "photos")
    assert sorted((row["path"], row["category"], row["parent"], row["source"]) for row in predicted) == [
        (row["path"], row["category"], row["parent"], row["source"]) for row in page.current.rows()
    ]
    report = api.report(run).read_text()
    assert "waders" in report and third not in report and str(run.parent) not in report

    edit(run / "assignments.csv", {"unlabelled/2-9.png": "heron"})  # The table still takes the name that it showed.
    for settings in ({}, {}, {"seed": 1}):
        rows = next_round(discover, page, **settings)
        assert [of_tint(shown(page), tint) for tint in (0, 3, 4)] == expected and by_user(page) == {
            "unlabelled/2-9.png"
        }
        assert rows["unlabelled/2-9.png"]["category"] == "Heron" and rows["unlabelled/1-7.png"]["category"] != names[1]
        assert (rows["unlabelled/3-0.png"]["parent"], rows["unlabelled/3-0.png"]["novel"]) == ("waders", "false")
    assert DiscoveryRun(run).round == 3 and not list(run.glob("*.kept-*"))
    next_round(discover, page, seed=0)
    while page.current.said.done:
        undo(page)
    assert answers(page) == first


def test_undo_is_exact_after_an_update_and_redo_brings_it_back(run, names, discover):
    page = opened(run)
    first, (third,) = answers(page), of_tint(shown(page), 3)
    do(page, "move", photos=ids(page, 3, range(12)), to="ibis")
    next_round(discover, page)
    second = answers(page)
    assert of_tint(shown(page), 3) == {"ibis"} and len(by_user(page)) == 12
    undo(page)
    assert answers(page) == first and taxoscope.load(run).categories.count(third) == 1
    do(page, "redo", entry=views.overview(page)["redo"]["entry"])
    assert answers(page) == second
    undo(page)
    next_round(discover, page)
    assert answers(page) == first and page.current.round.number == 3


def test_an_undone_label_goes_even_if_the_earlier_round_has_been_deleted(run, names, discover):
    page = opened(run)
    before = shown(page)
    do(page, "move", photos=ids(page, 0, [9]), to="ibis")
    next_round(discover, page)
    shutil.rmtree(run / "rounds")
    page.refresh()
    undo(page)
    assert shown(page) == before and not by_user(page) and page.current.pending == 1


def test_a_confirmed_photo_is_the_only_label_and_its_category_stays_new(run, discover):
    page = opened(run)
    (third,) = of_tint(shown(page), 3)
    do(page, "confirm", photos=ids(page, 3, [0]))
    rows = next_round(discover, page)
    assert by_user(page) == {"unlabelled/3-0.png"} and of_tint(shown(page), 3) == {third}
    assert {row["novel"] for row in rows.values() if row["category"] == third} == {"true"}
    assert {row["novel"] for row in taxoscope.load(run).predict(run.parent / "photos") if row["category"] == third} == {
        True
    }


def test_moving_the_surest_photos_moves_only_them(run, names):
    page = opened(run)
    before, (third,) = shown(page), of_tint(shown(page), 3)
    do(page, "move", photos=(surest := page.current.members(page.current.numbers[third])[-10:].tolist()), to=names[1])
    assert shown(page) == before | {page.current.paths[image]: names[1] for image in surest}


def test_photos_that_are_tapped_out_of_a_group_stay_out_of_its_category(run, names, discover):
    page = opened(run)
    (third,), labelled = of_tint(shown(page), 3), int(page.current.labelled.argmax())
    surest, outsider = int(page.current.members(page.current.numbers[third])[-1]), ids(page, 1, [9])[0]
    fitting = [image for image in ids(page, 3, range(3)) if image != surest]
    do(page, "move", photos=fitting, to=third, odd=[surest, outsider, labelled])
    next_round(discover, page)
    assert page.current.rejected == {surest: [third], outsider: [third]} and page.current.labelled[labelled]
    after = [page.current.names[page.current.category[image]] for image in (fitting[0], outsider, surest)]
    assert after[:2] == [third, names[1]] and after[2] != third


def test_a_mixed_category_is_asked_about_and_split(discover, tmp_path, run):
    discover(run="mixed", settings={"classes": 4, "train.precision": "fp32"})
    page = opened(tmp_path / "mixed")
    (name,) = [category["name"] for category in views.overview(page)["categories"] if category["mixed"]]
    first = next_questions(page.current, [])[0]
    assert page.current.names[first.categories[0]] == name
    assert len({page.current.paths[image].split("/")[1][0] for image in first.photos}) == 1
    later = next_questions(page.current, [subject_of(page.current, first.photos, first.categories)])
    assert first not in later and len({image for q in later for image in q.photos}) == sum(len(q.photos) for q in later)
    staying, leaving = (part[:8].tolist() for part in actions.two_parts(page.current, name))
    do(page, "move", photos=leaving[:1], to="in the dialog")
    do(page, "split", names=[name], photos=leaving, staying=staying)
    assert [page.current.names[page.current.category[image]] for image in leaving[:2]] == ["in the dialog", "new-1"]
    undo(page), undo(page)
    do(page, "split", names=[name], photos=leaving, staying=staying)
    discover(run="mixed", settings={"classes": "auto"})
    page.refresh()
    assert all(len(of_tint(shown(page), tint)) == 1 for tint in range(5)) and len({*shown(page).values()}) == 5
    assert "new-2" in shown(page).values()


def test_a_stale_tab_changes_nothing(run, names):
    page, other = opened(run), opened(run)
    (third,), (fourth,), photo = of_tint(shown(page), 3), of_tint(shown(page), 4), ids(page, 0, [9])
    do(page, "confirm", photos=ids(page, 1, [9]))
    stale, entry = page.stamp, views.overview(page)["undo"]["entry"]
    other.refresh()
    do(other, "move", photos=photo, to=names[2])
    do(other, "rename", names=[fourth], to=third)
    before = shown(other)
    for kind, details in (
        ("move", {"photos": photo, "to": names[1]}),
        ("move", {"photos": ids(page, 1, [8]), "to": names[1], "odd": photo}),
        ("move", {"photos": ids(page, 1, [8]), "to": fourth}),
        ("rename", {"names": [third], "to": "ibis"}),
        ("undo", {"entry": entry}),
    ):
        with pytest.raises(TaxoscopeError, match="changed in another tab"):
            do(page, kind, stale, **details)
    assert shown(page) == before == shown(opened(run))
    assert do(page, "confirm", stale, photos=ids(page, 1, [8]))["said"] == "Confirmed 1 photo"


def test_a_typed_category_is_offered_at_once(run):
    do(page := opened(run), "move", photos=ids(page, 3, [0]), to="ibis")
    offered = [[category["name"] for category in q["categories"]] for q in views.questions(page) if q["kind"] != "same"]
    assert offered and all("ibis" in names for names in offered)


def test_moves_csv_does_what_it_says_when_it_is_edited_or_deleted(run, discover):
    page = opened(run)
    before = page.current.parent("=1+1")
    do(page, "place", names=["=1+1"], to="first")
    next_round(discover, page)
    do(page, "place", names=["=1+1"], to="second")
    undo(page)
    assert page.current.parent("=1+1") == "first" and page.current.pending == 0
    (run / "moves.csv").write_text("parent,child\nthird,'=1+1\n")
    assert next_round(discover, page)["=1+1/1-0.png"]["parent"] == "third"
    (run / "moves.csv").unlink()
    page.refresh()
    assert page.current.parent("=1+1") == before
    do(page, "confirm", photos=list(range(100)))
    with pytest.raises(TaxoscopeError, match="Every photo has a label"):
        page.start_update()


def test_a_doubtful_label_shows_the_evidence_against_it_until_it_is_confirmed(run, names, discover):
    page = opened(run)
    do(page, "move", photos=ids(page, 0, [9]), to=names[1])
    next_round(discover, page)
    photo = ids(page, 0, [9])
    assert views.listed(page, None, "labels").tolist() == photo
    details, (row,) = views.details(page, photo[0]), table(run / "doubtful_labels.csv")
    assert details["alternatives"][0] == {"name": names[0], "chance": pytest.approx(float(row["confidence"]), abs=1e-4)}
    assert {near["category"] for near in details["nearest"]} == {names[0]}
    do(page, "confirm", photos=photo)
    next_round(discover, page, seed=1)
    assert views.overview(page)["doubted"] == 0 and not table(run / "doubtful_labels.csv")


@pytest.mark.parametrize(
    ("kind", "details", "message"),
    [
        ("move", {"photos": [0], "to": "Unlabelled"}, "stands for no label"),
        ("move", {"photos": [0], "to": "a\nb"}, "on one line"),
        ("move", {"photos": [0], "to": " "}, "1 to 200"),
        ("move", {"photos": [0], "to": "ROOT"}, "is a group"),
        ("rename", {"names": ["gone"], "to": "a"}, "no category 'gone'"),
        ("place", {"names": ["novel-001"], "to": "novel-002"}, "is a category"),
        ("place", {"names": ["root"], "to": "a"}, "not in the tree"),
        ("redo", {"entry": 1}, "The last action"),
    ],
)
def test_a_wrong_action_changes_nothing(run, kind, details, message):
    log = (run / ".corrections.jsonl").read_bytes()
    with pytest.raises(TaxoscopeError, match=message):
        do(opened(run), kind, **details)
    assert (run / ".corrections.jsonl").read_bytes() == log and not (run / "edits.csv").exists()


def test_no_action_is_taken_beside_a_round_or_on_an_old_one(run):
    page = opened(run)
    with locked(run / ".round.lock"), pytest.raises(TaxoscopeError, match="being updated"):
        do(page, "confirm", photos=[0])
    with pytest.raises(TaxoscopeError, match="Another round is shown"):
        do(page, "confirm", "0-0.1", photos=[0])
    do(page, "place", names=["novel-001"], to="inner")
    do(page, "place", names=["inner"], to="outer")
    with pytest.raises(TaxoscopeError, match="under itself"):
        do(page, "place", names=["outer"], to="inner")


def test_a_large_runs_tables_are_written_after_a_pause_or_at_the_end(run, monkeypatch):
    monkeypatch.setattr("taxoscope.discovery.review.session.WRITTEN_AT_ONCE", 0)
    monkeypatch.setattr("taxoscope.discovery.review.session.PAUSE", 600)
    do(page := opened(run), "move", photos=[0], to="ibis")
    before = (run / "assignments.csv").read_text()
    page.close()
    assert "ibis" not in before and "ibis" in (run / "assignments.csv").read_text()


def test_a_copied_project_uses_its_own_photos_and_other_runs_are_explained(run, discovered, one_rank):
    assert opened(run).folder == run.parent / "photos"
    shutil.move(run.parent / "photos", run.parent / "elsewhere")
    assert opened(run).folder == discovered / "photos"
    (run / ".origin.json").write_text((run / ".origin.json").read_text().replace(str(discovered), "/gone"))
    with pytest.raises(TaxoscopeError, match="are not in /gone/photos. Name their folder with --photos"):
        opened(run)
    assert opened(run, run.parent / "elsewhere").folder.name == "elsewhere"
    with pytest.raises(TaxoscopeError, match="is a run of `train`"):
        opened(one_rank)
