"""Tables that were left open, folders that were rearranged and tabs that fell behind."""

import os
import shutil

import pytest
from helpers import picture, table
from stand_in import discover, edit, make_photos

from taxoscope import TaxoscopeError
from taxoscope.data.sources.tables import write_table
from taxoscope.discovery.annotations.corrections import current_answers
from taxoscope.discovery.annotations.spreadsheets import Repair
from taxoscope.discovery.review.routes import Action, _decide
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.records.rounds import DiscoveryRun

A, B, C = (f"unlabelled/north/IMG{number}.jpg" for number in range(3))


class Project:
    def __init__(self, folder):
        self.photos, self.run = make_photos(folder / "photos"), folder / "run"
        discover(self.photos, self.run)
        self.tab = ReviewSession(DiscoveryRun(self.run), None)

    def rows(self):
        return {row["path"]: row for row in current_answers(DiscoveryRun(self.run)).rows()}

    def labels(self):
        return {path: row["category"] for path, row in self.rows().items() if row["source"] == "user"}

    def corrected(self):
        return {path: label for path, label in self.labels().items() if path.partition("/")[0] != label}

    def act(self, kind, *paths, stamp=None, **details):
        self.tab.refresh()
        current, stamp = self.tab.current, stamp or self.tab.stamp
        entry = current.said.done[-1] if kind == "undo" else 0
        action = Action(kind=kind, stamp=stamp, photos=[*map(current.paths.index, paths)], entry=entry, **details)
        self.tab.act(stamp, lambda *answers: _decide(action, *answers))

    def save(self, name, rows, *columns):
        columns = columns or list(rows[0])
        write_table(self.run / name, columns, ([row[column] for column in columns] for row in rows))

    def move(self, old, new):
        (self.photos / new).parent.mkdir(exist_ok=True)
        (self.photos / old).rename(self.photos / new)

    def new_categories(self):
        found = sorted({row["category"] for row in self.rows().values() if row["novel"]})
        assert found
        return found


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_two_columns_of_a_table_from_between_two_actions_are_no_edit(project):
    project.act("rename", names=project.new_categories()[:1], to="stork")
    project.act("move", A, to="heron")
    opened = table(project.run / "assignments.csv")
    project.act("rename", names=["stork"], to="ibis")
    project.act("move", A, to="egret")
    project.save("assignments.csv", opened, "path", "category")
    assert project.corrected() == {A: "egret"}


def test_two_columns_of_guesses_for_other_photos_are_refused(project, tmp_path):
    write_table(tmp_path / "other.csv", ("path", "category"), [(path, "stork") for path in (A, B, C)])
    with pytest.raises(TaxoscopeError, match="nothing shows whether you or the model"):
        discover(project.photos, project.run, labels=tmp_path / "other.csv")


def test_a_list_of_edits_that_was_left_open_changes_only_what_was_typed(project):
    project.act("move", A, B, to="stork")
    opened = table(project.run / "edits.csv")
    project.act("move", C, to="crane")
    project.act("rename", names=["stork"], to="ibis")
    opened[0]["label"] = "egret"
    project.save("edits.csv", opened)
    assert project.corrected() == {A: "egret", B: "ibis", C: "crane"}
    project.act("move", A, to="heron")
    project.save("edits.csv", opened[:1])
    assert project.corrected() == {A: "heron", C: "crane"}


@pytest.mark.parametrize("last", ["assignments.csv", "edits.csv"])
def test_the_table_that_was_saved_later_wins(project, last):
    project.act("move", A, to="stork")
    edit(project.run / "assignments.csv", {A: "assignments.csv"})
    project.save("edits.csv", [table(project.run / "edits.csv")[0] | {"label": "edits.csv"}])
    os.utime(project.run / last, (later := (project.run / last).stat().st_mtime + 5, later))
    assert project.corrected() == {A: last}


def test_a_name_that_was_given_up_is_new_in_a_table_that_no_longer_shows_it(project):
    project.act("rename", names=project.new_categories()[:1], to="stork")
    project.act("undo")
    edit(project.run / "assignments.csv", {A: "stork"})
    assert project.corrected() == {A: "stork"}


def test_photos_that_swap_their_places_are_followed(project):
    project.act("move", A, to="stork")
    project.move(A, "spare.jpg"), project.move(B, A), project.move("spare.jpg", B)
    assert project.corrected() == {B: "stork"}


def test_a_folder_keeps_its_name_when_the_naming_is_undone_and_renames_nothing_when_it_is_emptied(project):
    project.act("rename", names=(names := project.new_categories()[:1]), to="stork")
    project.move("heron/IMG0.jpg", "stork/1.jpg")
    project.act("undo")
    assert project.labels()["stork/1.jpg"] == "stork" and names[0] in project.new_categories()
    project.act("move", A, to="stork")
    project.move("stork/1.jpg", "ibis/1.jpg")
    assert project.corrected() == {A: "stork"}


def test_identical_files_share_the_label_of_the_one_that_is_filed(project):
    shutil.copy(project.photos / A, project.photos / "twin.jpg")
    discover(project.photos, project.run)
    project.act("move", A, to="stork")
    project.move("twin.jpg", "egret/twin.jpg")
    assert project.corrected() == {A: "egret"} and project.labels()["egret/twin.jpg"] == "egret"


def test_undo_after_an_update_is_exact_although_photos_came_and_went(project):
    def answers():
        return {path: (row["category"], row["confidence"], row["source"]) for path, row in project.rows().items()}

    before = answers()
    project.act("rename", names=project.new_categories()[:1], to="heron")
    picture(project.photos / "added.jpg", 99), (project.photos / C).unlink(), before.pop(C)
    discover(project.photos, project.run)
    project.act("undo")
    after = answers()
    assert after.pop("added.jpg")[2] == "model" and after == before


def test_a_stale_tab_cannot_merge_by_naming(project):
    stamp = project.tab.stamp
    project.act("rename", names=["heron"], to="stork")
    with pytest.raises(TaxoscopeError, match="another tab"):
        project.act("rename", names=["egret"], to="Stork", stamp=stamp)


def test_a_copied_project_reads_its_own_table_of_labels(tmp_path):
    photos, labels = make_photos(tmp_path / "first/photos"), tmp_path / "first/labels.csv"
    labels.write_text(f"path,label\n{A},stork\n")
    discover(photos, tmp_path / "first/run", labels=labels)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (copy / "labels.csv").write_text(f"path,label\n{A},ibis\n")
    assert discover(copy / "photos", copy / "run")[A] == "ibis"


@pytest.mark.parametrize(
    ("issued", "saved", "damage"),
    [
        *[("007", "7", True), ("1.10", "1,1", True), ("3-4", "03. Apr", True), ("3-4", "45355", True)],
        *[("héron", "hŽron", True), ("héron", "heron", True), ("héron", "h_ron", True), ("аист", "????", True)],
        *[("аист", "аист".encode().decode(page), True) for page in ("cp1251", "mac_roman")],
        *[("1", "2", False), ("3-4", "3-5", False), ("аист", "журавль", False), ("аист", "stork", False)],
        *[("аист", "", False), ("héron", "hérisson", False), ("7", "a 7", False)],
    ],
)
def test_damage_is_told_from_an_edit_in_a_single_row(issued, saved, damage):
    assert Repair("table", [(issued, saved)], [issued])(saved, issued, 2) == (issued if damage else saved)


def test_a_copied_project_whose_folders_were_all_renamed_uses_its_own_photos(tmp_path):
    discover(make_photos(tmp_path / "first/photos"), tmp_path / "first/run")
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    for old, new in {"heron": "stork", "egret": "ibis", "unlabelled": "unsorted"}.items():
        (copy / "photos" / old).rename(copy / "photos" / new)
    tab = ReviewSession(DiscoveryRun(copy / "run"), None)
    assert tab.folder == copy / "photos"
    assert {row["category"] for row in tab.current.rows() if row["source"] == "user"} == {"stork", "ibis"}


def test_predict_says_of_a_filed_photos_unlabelled_twin_what_the_table_says(project):
    shutil.copy(project.photos / "heron/IMG0.jpg", project.photos / "twin.jpg")
    discover(project.photos, project.run)
    current, rows = current_answers(DiscoveryRun(project.run)), project.rows()
    content = rows["twin.jpg"]["id"].partition("-")[0]
    cells = {path: current.overlay().corrected(path, content, "egret") for path in (*rows, "elsewhere.jpg")}
    assert cells["twin.jpg"].items() <= rows["twin.jpg"].items() and rows["twin.jpg"]["source"] == "model"
    assert "category" in cells["twin.jpg"]
    assert cells["heron/IMG0.jpg"]["source"] == cells["elsewhere.jpg"]["source"] == "user"
