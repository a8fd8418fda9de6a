"""The page's actions, their store, and the rounds that use them."""

import random
import shutil
import tarfile

import pytest
from helpers import ROOT, table
from stand_in import edit

from taxoscope import TaxoscopeError
from taxoscope.discovery.review import actions, views
from taxoscope.discovery.review.desk import Desk
from taxoscope.discovery.review.questions import next_questions, subject_of
from taxoscope.records.run import Run
from taxoscope.storage import locked


def do(desk, action, *arguments):
    return desk.act(desk.stamp, lambda sorting: action(sorting, *arguments))


def shown(desk):
    return dict(zip(desk.sorting.round.paths, (desk.sorting.names[n] for n in desk.sorting.category), strict=True))


def ids(desk, tint, numbers):
    return [desk.sorting.round.paths.index(f"unlabelled/{tint}-{number}.png") for number in numbers]


def of_tint(found, tint):
    return {category for path, category in found.items() if f"/{tint}-" in path}


def next_round(discover, desk):
    rows = discover(settings={"train.precision": "fp32"})
    rows = {path.removeprefix("'"): row | {"category": row["category"].removeprefix("'")} for path, row in rows.items()}
    desk.refresh()
    assert shown(desk) == {path: row["category"] for path, row in rows.items()} and desk.sorting.pending == 0
    return rows


def test_what_the_page_shows_is_what_the_next_round_says(run, names, discover):
    desk = Desk(Run(run), None)
    (third,), (fourth,) = of_tint(shown(desk), 3), of_tint(shown(desk), 4)
    do(desk, actions.rename, third, " =ibis ")
    do(desk, actions.rename, names[0], "heron")
    do(desk, actions.rename, fourth, "=IBIS")
    do(desk, actions.place, "=ibis", "waders")
    do(desk, actions.reject, ids(desk, 1, [7]))
    before = shown(desk)
    assert [of_tint(before, tint) for tint in (0, 2, 3, 4)] == [{"heron"}, {names[2]}, {"=ibis"}, {"=ibis"}]
    edit(run / "assignments.csv", {"unlabelled/2-9.png": "heron"})  # both ways mix
    rows = next_round(discover, desk)
    changed = {desk.sorting.round.paths[image] for image in desk.changed}
    assert (
        changed - {"unlabelled/1-7.png"} == {"unlabelled/2-9.png"}
        and rows["unlabelled/1-7.png"]["category"] != names[1]
    )
    assert rows["unlabelled/3-0.png"]["parent"] == "waders" and "'=ibis" in (run / "edits.csv").read_text()
    next_round(discover, desk)
    assert Run(run).round == 2 and not list(run.glob("*.kept-*"))

    for entry in sorted(desk.ledger.entries, reverse=True):
        desk.undo(desk.stamp, entry)
    assert [row["path"] for row in table(run / "edits.csv")] == ["unlabelled/2-9.png"]
    rows = next_round(discover, desk)
    assert rows["unlabelled/1-7.png"]["category"] == names[1] and rows["unlabelled/0-7.png"]["category"] == names[0]
    assert len({rows[f"unlabelled/{tint}-0.png"]["category"] for tint in (3, 4)} - {"=ibis"}) == 2


def test_a_rejection_alone_makes_a_new_round(run, names, discover):
    desk = Desk(Run(run), None)
    do(desk, actions.reject, ids(desk, 1, [7]))
    assert desk.sorting.pending == 1 and next_round(discover, desk)["unlabelled/1-7.png"]["category"] != names[1]


def test_photos_that_are_tapped_out_of_a_group_stay_out_of_its_category(run, names, discover):
    desk = Desk(Run(run), None)
    (third,), labelled = of_tint(shown(desk), 3), int(desk.sorting.labelled.argmax())
    surest, outsider = int(desk.sorting.round.surest[desk.sorting.numbers[third]][0]), ids(desk, 1, [9])[0]
    fitting = [image for image in ids(desk, 3, range(3)) if image != surest]
    do(desk, actions.move, fitting, third, [surest, outsider, labelled])
    next_round(discover, desk)
    assert desk.sorting.rejected == {surest: [third], outsider: [third]} and desk.sorting.labelled[labelled]
    after = [desk.sorting.names[desk.sorting.category[image]] for image in (fitting[0], outsider, surest)]
    assert after[:2] == [third, names[1]] and after[2] != third


def test_a_mixed_category_is_asked_about_and_split(discover, tmp_path, run):
    discover(run="mixed", settings={"classes": 4, "train.precision": "fp32"})
    desk = Desk(Run(tmp_path / "mixed"), None)
    (name,) = [category["name"] for category in views.overview(desk)["categories"] if category["mixed"]]
    first = next_questions(desk.sorting, [])[0]
    assert desk.sorting.names[first.categories[0]] == name
    assert len({desk.sorting.round.paths[image].split("/")[1][0] for image in first.photos}) == 1
    later = next_questions(desk.sorting, [subject_of(desk.sorting, first.photos, first.categories)])
    assert first not in later and len({image for q in later for image in q.photos}) == sum(len(q.photos) for q in later)
    staying, leaving = actions.two_parts(desk.sorting, name)
    do(desk, actions.split, name, leaving[:8].tolist(), staying[:8].tolist(), None)
    discover(run="mixed", settings={"classes": "auto"})
    desk.refresh()
    assert all(len(of_tint(shown(desk), tint)) == 1 for tint in range(5)) and len({*shown(desk).values()}) == 5


@pytest.mark.parametrize("seed", range(4))
def test_any_actions_of_two_servers_are_stored_and_can_be_undone(run, seed):
    desks, draw = [Desk(Run(run), None) for _ in range(2)], random.Random(seed)

    def state(desk):
        desk.refresh()
        groups = {desk.sorting.parent(name) for name in shown(desk).values()}
        places = {name: desk.sorting.parent(name) for name in {*shown(desk).values(), *groups}}
        return shown(desk), desk.sorting.labelled.tolist(), places

    states = [state(desks[0])]
    while len(states) < 25:
        desk = draw.choice(desks)
        photos, present = draw.sample(range(100), draw.randint(1, 30)), sorted({*state(desk)[0].values()})
        name, other = draw.choice(present), draw.choice([*present, "a", "B", "b"])
        choices = [(actions.move, photos, other), (actions.move, photos, None), (actions.confirm, photos)]
        choices += [(actions.reject, photos), (actions.rename, name, other), (actions.place, name, draw.choice("xyz"))]
        try:
            do(desk, *draw.choice(choices))
        except TaxoscopeError:
            continue
        states.append(state(desks[0]))
        assert states[-1] == state(desks[1])
    assert states[-1] == state(Desk(Run(run), None))
    for entry in range(24, 0, -1):
        draw.choice(desks).undo(desks[0].stamp, entry)
        assert state(desks[0]) == states[entry - 1]
    assert desks[0].sorting.pending == 0


def test_a_category_follows_only_its_surest_photos_and_a_rejected_one_is_not_among_them(run, names):
    desk = Desk(Run(run), None)
    (third,), (fourth,) = of_tint(shown(desk), 3), of_tint(shown(desk), 4)
    do(desk, actions.move, desk.sorting.round.surest[desk.sorting.numbers[third]][1:].tolist(), names[1])
    assert of_tint(shown(desk), 3) == {third, names[1]}
    do(desk, actions.rename, names[0], "other")
    do(desk, actions.rename, fourth, names[0])
    assert of_tint(shown(desk), 0) == {"other"}
    do(desk, actions.reject, rejected := ids(desk, 2, range(6, 20)))
    assert desk.sorting.confidence[rejected].max() < 0.5


def test_undoing_a_second_move_keeps_a_first_that_a_round_has_used(run, discover):
    desk = Desk(Run(run), None)
    do(desk, actions.place, "=1+1", "first")
    next_round(discover, desk)
    do(desk, actions.place, "=1+1", "second")
    desk.undo(desk.stamp, 2)
    assert desk.sorting.moves["=1+1"] == "first" and desk.sorting.pending == 0
    do(desk, actions.confirm, range(100))
    with pytest.raises(TaxoscopeError, match="Every photo has a label"):
        desk.start_update()


def test_an_undo_after_an_update_says_so_and_trusts_no_number_of_a_group(run, names, discover):
    desk = Desk(Run(run), None)
    do(desk, actions.move, photos := ids(desk, 0, [8, 9]), "first")
    (run / "edits.csv").write_text(
        "path,label,parent\n" + "".join(f"unlabelled/0-{n}.png,first,group-9\n" for n in (8, 9))
    )
    do(desk, actions.move, photos, names[0])
    next_round(discover, desk)
    assert "update again" in desk.undo(desk.stamp, 2)["said"]
    assert {edit.parent for edit in desk.sorting.edits.values()} == {desk.sorting.parent(names[0])}
    do(desk, actions.confirm, photos)
    assert "update again" not in desk.undo(desk.stamp, 2)["said"]


def test_a_doubtful_label_from_the_page_is_listed_until_it_is_confirmed(run, names, discover):
    desk = Desk(Run(run), None)
    do(desk, actions.move, ids(desk, 0, [9]), names[1])
    next_round(discover, desk)
    assert views.listed(desk, None, "labels").tolist() == ids(desk, 0, [9])
    do(desk, actions.confirm, ids(desk, 0, [9]))
    assert views.overview(desk)["doubted"] == 0


def test_an_undo_leaves_a_later_correction_alone(run):
    desk = Desk(Run(run), None)
    do(desk, actions.move, ids(desk, 0, [8, 9]), "first")
    do(desk, actions.move, ids(desk, 0, [9]), "second")
    desk.undo(desk.stamp, 1)
    assert [(row["path"], row["label"]) for row in table(run / "edits.csv")] == [("unlabelled/0-9.png", "second")]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ((actions.move, [0], "Unlabelled"), "stands for no label"),
        ((actions.move, [0], "a\nb"), "on one line"),
        ((actions.move, [0], " "), "1 to 200"),
        ((actions.move, [0], "ROOT"), "is a group"),
        ((actions.rename, "gone", "a"), "no category 'gone'"),
        ((actions.place, "novel-001", "novel-002"), "is a category"),
        ((actions.place, "root", "a"), "not in the tree"),
    ],
)
def test_a_wrong_action_changes_nothing(run, action, message):
    with pytest.raises(TaxoscopeError, match=message):
        do(Desk(Run(run), None), *action)
    assert not (run / "edits.csv").exists() and not (run / ".history").exists()


def test_no_action_is_taken_beside_a_round_or_on_an_old_one(run):
    desk = Desk(Run(run), None)
    with locked(run / ".round.lock"), pytest.raises(TaxoscopeError, match="being updated"):
        do(desk, actions.confirm, [0])
    with pytest.raises(TaxoscopeError, match="new round has finished"):
        desk.act("0-0", lambda sorting: actions.confirm(sorting, [0]))
    do(desk, actions.place, "novel-001", "inner")
    do(desk, actions.place, "inner", "outer")
    with pytest.raises(TaxoscopeError, match="under itself"):
        do(desk, actions.place, "outer", "inner")


def test_moved_photos_and_other_runs_are_explained(run, one_rank):
    shutil.move(run.parent / "photos", run.parent / "elsewhere")
    with pytest.raises(TaxoscopeError, match="are not in /gone/photos. Name their folder with --photos"):
        Desk(Run(run), None)
    assert Desk(Run(run), run.parent / "elsewhere").folder.name == "elsewhere"
    with pytest.raises(TaxoscopeError, match="is a run of `train`"):
        Desk(Run(one_rank), None)


def test_a_run_of_release_1_can_be_reviewed(tmp_path):
    with tarfile.open(ROOT / "tests/released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with pytest.raises(TaxoscopeError, match="does not say where"):
        Desk(Run(tmp_path / "discover"), None)
    desk = Desk(Run(tmp_path / "discover"), tmp_path / "photos")
    assert shown(desk) == {row["path"]: row["category"] for row in table(tmp_path / "discover/assignments.csv")}
    image = views.questions(desk) and int(views.listed(desk, None, "doubtful")[0])
    do(desk, actions.move, [image], "stork")
    assert views.details(Desk(Run(tmp_path / "discover"), tmp_path / "photos"), image)["category"] == "stork"
