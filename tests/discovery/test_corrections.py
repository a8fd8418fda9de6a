"""No correction is lost, and none is invented."""

import itertools
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import picture, table
from PIL import Image
from stand_in import discover, edit, killed_at, make_photos

from taxoscope import TaxoscopeError
from taxoscope.data.sources.tables import write_table
from taxoscope.discovery.rounds import run_lock
from taxoscope.records.rounds import DiscoveryRun

NORTH, SOUTH = "unlabelled/north/IMG0.jpg", "unlabelled/south/IMG1.jpg"


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def photos(tmp_path):
    discover(make_photos(tmp_path / "photos"), tmp_path / "run")
    return tmp_path / "photos"


@pytest.fixture
def run(photos):
    return photos.with_name("run")


def corrected(labels):
    return {path: label for path, label in labels.items() if label and label != path.partition("/")[0]}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_edits_moves_renames_kills_and_reruns(photos, run, seed):
    dice, fresh, typed = random.Random(seed), itertools.count(100), {}  # labels by a photo's bytes

    def files(pattern="unlabelled/*/*.jpg"):
        return sorted(photos.glob(pattern))

    def check(**options):
        labels = discover(photos, run, **options)
        assert labels.keys() == {str(file.relative_to(photos)) for file in photos.rglob("*.jpg")}
        for path, label in labels.items():
            own = None if path.startswith("unlabelled") else path.partition("/")[0]
            assert label == typed.get((photos / path).read_bytes(), own), path

    def shown_now():
        """The photo behind each row of a new assignments.csv, and the row's category."""
        rows = table(run / "assignments.csv")
        return {row["path"]: ((photos / row["path"]).read_bytes(), row["category"].lstrip("'")) for row in rows}

    def type_a_label(out=None):
        content, issued = shown[path := dice.choice(sorted(shown))]
        others = [name for name in ("heron", "egret", "1.1", "1.10", "=x") if name != issued]
        typed[content] = label = dice.choice(others)
        return edit(run / "assignments.csv", {path: label}, out and out.with_stem(f"copy{next(fresh)}"))

    def after(work):
        """A new table is a new file, and an edited one is not."""
        with (run / "assignments.csv").open() as before:
            work()
            if not os.path.samestat(os.fstat(before.fileno()), (run / "assignments.csv").stat()):
                shown.clear()
                shown.update(shown_now())

    shown = shown_now()
    for action in dice.choices(["edit", "copy", "move", "rename", "swap", "reuse", "kill", "rerun"], k=24):
        if action == "edit":
            type_a_label()
        elif action == "move":
            dice.choice(files("unlabelled/*")).rename(photos / f"unlabelled/site{next(fresh)}")
        elif action == "rename":
            (file := dice.choice(files())).rename(file.with_stem(f"IMG{next(fresh)}"))
        elif action == "swap":
            first, second = dice.sample(files(), 2)
            contents = first.read_bytes(), second.read_bytes()
            second.write_bytes(contents[0]), first.write_bytes(contents[1])
        elif action == "reuse":  # the card is emptied, and a new photo gets an old name
            picture(dice.choice(files()), next(fresh))
        elif action == "kill":
            after(lambda: killed_at(dice.randrange(45), lambda: discover(photos, run)))
        else:
            after(check)
            if action == "copy":
                after(lambda: check(labels=type_a_label(photos.with_name("copy.csv"))))
    check()


def test_a_kill_at_any_moment_leaves_a_whole_table_and_loses_no_edit(photos, run, tmp_path):
    edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": "ibis"})
    for moment in itertools.count():
        copy = shutil.copytree(run, tmp_path / f"run{moment}")
        died = killed_at(moment, lambda copy=copy: discover(photos, copy))
        assert len(table(copy / "assignments.csv")) == 12
        edit(copy / "assignments.csv", {"unlabelled/south/IMG1.jpg": "stork"})
        assert corrected(discover(photos, copy)) == {
            "unlabelled/north/IMG0.jpg": "ibis",
            "unlabelled/south/IMG1.jpg": "stork",
        }
        if not died:
            break
    assert moment > 20


def test_an_edit_that_is_saved_during_a_round_counts(photos, run, monkeypatch):
    import stand_in

    def edit_meanwhile(*arguments, answer=stand_in.answer):
        edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": "ibis"})
        answer(*arguments)

    picture(photos / "new.jpg", 50)
    with monkeypatch.context() as patch:
        patch.setattr(stand_in, "answer", edit_meanwhile)
        discover(photos, run)
    assert [row["path"] for row in table(run / "assignments.csv") if row["category"] == "ibis"] == [NORTH]
    assert corrected(discover(photos, run)) == {NORTH: "ibis"}


def test_a_correction_follows_its_photo_through_keywords_absence_and_a_renamed_class(photos, run, tmp_path):
    for label in ("ibis", "heron"):
        edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": label, "heron/IMG1.jpg": "egret"})
        discover(photos, run)
    away = (photos / "unlabelled/north").rename(tmp_path / "away")
    assert corrected(discover(photos, run)) == {"heron/IMG1.jpg": "egret"}
    raw = (away / "IMG0.jpg").read_bytes()
    (away / "IMG0.jpg").write_bytes(raw[:2] + b"\xff\xfe\x00\x07hello" + raw[2:])
    assert Image.open(away / "IMG0.jpg").info["comment"] == b"hello"
    away.rename(photos / "unlabelled/back")
    (photos / "heron").rename(photos / "grey heron")
    assert corrected(discover(photos, run)) == {
        "unlabelled/back/IMG0.jpg": "grey heron",
        "grey heron/IMG1.jpg": "egret",
    }


def test_a_later_move_into_a_class_folder_counts(photos, run, capsys):
    copy = edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": "ibis"}, run.with_name("copy.csv"))
    discover(photos, run, labels=copy)
    (photos / "unlabelled/north/IMG0.jpg").rename(photos / "egret/moved.jpg")
    assert corrected(discover(photos, run, labels=copy)) == {}
    assert "their new folders count" in capsys.readouterr().err


def test_a_table_that_is_given_again_yields_to_later_edits_and_outlives_its_round(photos, run):
    novel = [row["path"] for row in table(run / "assignments.csv") if row["path"].startswith("unlabelled")]
    copy = edit(run / "assignments.csv", {novel[0]: "ibis"}, run.with_name("copy.csv"))
    discover(photos, run, labels=copy)
    edit(run / "assignments.csv", {novel[0]: "stork"})
    for _ in range(2):
        assert corrected(discover(photos, run, labels=copy)) == {novel[0]: "stork"}
        shutil.rmtree(run / "rounds", ignore_errors=True)


def test_the_old_name_of_a_renamed_class_can_be_given_again(photos, run):
    (photos / "egret").rename(photos / "stork")
    discover(photos, run)
    edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": "egret"})
    for _ in range(2):
        assert corrected(discover(photos, run)) == {"unlabelled/north/IMG0.jpg": "egret"}


def test_edits_csv_does_what_it_says_when_it_is_edited_or_deleted(photos, run):
    edit(run / "assignments.csv", {NORTH: "ibis", SOUTH: "stork", "heron/IMG1.jpg": "egret"})
    discover(photos, run)
    lines = (run / "edits.csv").read_text().replace(",ibis,", ",crane,").splitlines()
    lines = [line for line in lines if "stork" not in line] + ["unlabelled/south/IMG2.jpg,heron"]
    (run / "edits.csv").write_text("\n".join(lines))
    expected = {NORTH: "crane", "heron/IMG1.jpg": "egret", "unlabelled/south/IMG2.jpg": "heron"}
    assert corrected(discover(photos, run)) == expected == corrected(discover(photos, run))
    shutil.copy(run / "edits.csv", kept := run.with_name("kept.csv"))
    (run / "edits.csv").unlink()
    assert corrected(discover(photos, run)) == {} and not (run / "edits.csv").exists()
    assert corrected(discover(photos, run, labels=kept)) == expected


def test_an_edit_can_be_taken_back_in_its_table_and_made_again(photos, run):
    issued = shutil.copy(run / "assignments.csv", run.with_name("issued.csv"))
    for changes in ({NORTH: "ibis"}, {}, {NORTH: "ibis"}):
        assert corrected(discover(photos, run, labels=edit(issued, changes, run.with_name("mine.csv")))) == changes


@pytest.mark.parametrize("last", ["table", "folder"])
def test_of_an_edit_and_a_move_the_later_counts(photos, run, last):
    edit(run / "assignments.csv", {NORTH: "ibis"})
    moved = (photos / NORTH).rename(photos / "egret/moved.jpg").stat().st_ctime
    os.utime(run / "assignments.csv", (moved, moved + (5 if last == "table" else -5)))
    assert discover(photos, run)["egret/moved.jpg"] == {"table": "ibis", "folder": "egret"}[last]


def test_two_folders_that_swap_names_keep_their_corrections(photos, run):
    path = next(row["path"] for row in table(run / "assignments.csv") if row["novel"] == "true")
    edit(run / "assignments.csv", {path: "heron"})
    discover(photos, run)
    for old, new in (("heron", "spare"), ("egret", "heron"), ("spare", "egret")):
        (photos / old).rename(photos / new)
    assert corrected(discover(photos, run)) == {path: "egret"}


def cut_down(source, changes, out, only=None):
    rows = [(row["path"], changes.get(row["path"], row["category"])) for row in table(source)]
    write_table(out, ("path", "category"), [row for row in rows if only is None or row[0] in only])
    return out


def test_a_table_without_its_ids_gives_only_its_edits_or_is_refused(photos, run, tmp_path):
    first = shutil.copy(run / "assignments.csv", tmp_path / "first.csv")
    cut_down(first, {NORTH: "ibis"}, run / "assignments.csv")
    assert corrected(discover(photos, run)) == {NORTH: "ibis"}
    old = cut_down(first, {SOUTH: "stork"}, tmp_path / "old.csv")
    assert corrected(discover(photos, run, labels=old)) == {NORTH: "ibis", SOUTH: "stork"}
    (tmp_path / "other.csv").write_text("path,category\nelsewhere.jpg,heron\n")
    shutil.rmtree(run / "rounds")
    for unclear in (tmp_path / "other.csv", cut_down(first, {}, tmp_path / "stale.csv")):
        with pytest.raises(TaxoscopeError, match="nothing shows whether you or the model chose"):
            discover(photos, run, labels=unclear)
    (tmp_path / "said.csv").write_text("path,category,source\nunlabelled/north/IMG2.jpg,crane,user\n")
    assert corrected(discover(photos, run, labels=tmp_path / "said.csv"))["unlabelled/north/IMG2.jpg"] == "crane"


DAMAGE = {
    "read as Windows-1252": lambda cell: cell.encode().decode("cp1252", "replace"),
    "saved as ASCII": lambda cell: cell.encode("ascii", "replace").decode(),
    "dates": lambda cell: {"SEPT2": "02-Sep", "1-2": "02.01.2026"}.get(cell, as_a_number(cell)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_spreadsheets_damage_is_no_edit(tmp_path, damage):
    photos, run = make_photos(tmp_path / "photos", ("gr\u00fcn", "\u732b", "SEPT2", "1-2", "rot")), tmp_path / "run"
    discover(photos, run)
    assert (run / "assignments.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,")
    changes = {"rot/IMG0.jpg": "gr\u00fcn", "SEPT2/IMG0.jpg": "rot", "\u732b/IMG1.jpg": "1-2"}
    edit(run / "assignments.csv", changes, saved=DAMAGE[damage])
    assert corrected(discover(photos, run)) == changes


def test_a_deleted_photo_leaves_with_its_last_round_and_no_copy_has_metadata(photos, run):
    (exif := Image.Exif())[0x010F] = "PRIVATE-CAMERA"
    for name in ("nest.jpg", "nest.png"):
        Image.open(picture(photos / name, 70 + len(name) + name.count("j"))).save(photos / name, exif=exif)
    pixels = (raw := (photos / "nest.jpg").read_bytes())[raw.index(b"\xff\xda") :]
    (photos / "nest.jpg").write_bytes(raw + b"PRIVATE-CAMERA's video")
    picture(photos / "stays.jpg", 80)
    discover(photos, run)

    def holders(content):
        return [path for path, stored in snapshot(run).items() if stored and content in stored]

    assert holders(pixels) and not holders(b"PRIVATE-CAMERA")
    (photos / "nest.jpg").unlink()
    discover(photos, run)
    assert holders(pixels)
    shutil.rmtree(run / "rounds")
    assert "stays.jpg" in discover(photos, run) and not holders(pixels) and not holders(b"nest.jpg")
    DiscoveryRun(run).shards().verify()


def test_sorting_into_folders_beside_a_kept_table_is_refused_until_the_user_chooses(photos, tmp_path):
    run, own = tmp_path / "other", tmp_path / "own.csv"
    own.write_text("path,label\nheron/IMG0.jpg,a\negret/IMG0.jpg,b\n")
    discover(photos, run, labels=own)
    (photos / "ibis").mkdir()
    (photos / NORTH).rename(photos / "ibis/0.jpg")
    with pytest.raises(TaxoscopeError, match=f"folders 'ibis'.*--labels none.*--labels {own}"):
        discover(photos, run)
    assert discover(photos, run, labels=own)["ibis/0.jpg"] is None is discover(photos, run)["ibis/0.jpg"]
    assert discover(photos, run, labels=Path("none"))["ibis/0.jpg"] == "ibis"


def test_a_users_own_table_follows_its_photos_and_goes_on_under_edits(photos, tmp_path):
    run, own = tmp_path / "other", tmp_path / "own.csv"
    own.write_text("path,label\nunlabelled/north/IMG0.jpg,a\nunlabelled/south/IMG0.jpg,b\nlater.jpg,c\n")
    discover(photos, run, labels=own)
    (photos / "unlabelled/north").rename(photos / "unlabelled/west")
    expected = {"unlabelled/west/IMG0.jpg": "a", "unlabelled/south/IMG0.jpg": "b"}
    assert corrected(discover(photos, run, labels=own)) == expected
    edit(run / "assignments.csv", {"heron/IMG0.jpg": "d"})
    picture(photos / "later.jpg", 60)
    for _ in range(2):  # the same command again resumes
        assert corrected(discover(photos, run)) == expected | {"heron/IMG0.jpg": "d", "later.jpg": "c"}
    assert len(DiscoveryRun(run).earlier()) == 2


def as_a_number(cell):
    with suppress(ValueError):
        return f"{float(cell):g}"
    return cell.upper() if cell in ("true", "false") else cell


@pytest.mark.parametrize(
    ("changes", "saved", "expected"),
    [
        ({"1.10/IMG0.jpg": "1.1", "1.1/IMG1.jpg": "1.10"}, str, None),
        ({}, as_a_number, None),
        ({"1.10/IMG0.jpg": "007"}, as_a_number, None),
        ({"007/IMG0.jpg": "1.10"}, as_a_number, "could be any of '1.1', '1.10', which a spreadsheet has made alike"),
    ],
)
def test_names_that_are_the_same_number(tmp_path, changes, saved, expected):
    photos, run = make_photos(tmp_path / "photos", ("1.1", "1.10", "007")), tmp_path / "run"
    discover(photos, run)
    edit(run / "assignments.csv", changes, saved=saved)
    if expected:
        with pytest.raises(TaxoscopeError, match=expected):
            discover(photos, run)
    else:
        assert corrected(discover(photos, run)) == changes


@pytest.mark.parametrize("second", ["heron/IMG0.jpg", "copy.jpg"])
def test_two_rows_that_disagree_about_one_photo_are_refused(photos, run, second):
    shutil.copy(photos / "heron/IMG0.jpg", photos / "copy.jpg")
    discover(photos, run)
    edit(run / "assignments.csv", {"heron/IMG0.jpg": "ibis", "copy.jpg": "stork" if second == "copy.jpg" else "ibis"})
    if second != "copy.jpg":
        with (run / "assignments.csv").open("a") as file:
            file.write("heron/IMG0.jpg,stork\n")
    before = snapshot(run)
    with pytest.raises(TaxoscopeError, match=r"is '(ibis|stork)' on line \d+ and '(ibis|stork)' on line \d+. Keep one"):
        discover(photos, run)
    assert snapshot(run) == before


def test_a_mistyped_name_is_pointed_out(photos, run, capsys):
    edit(run / "assignments.csv", {"unlabelled/north/IMG0.jpg": "herom", "unlabelled/north/IMG1.jpg": "hawk"})
    discover(photos, run)
    said = capsys.readouterr().err
    assert "'herom' is a class of its own, but is close to 'heron'" in said and said.count("is close to") == 1


@pytest.mark.parametrize(
    "files",
    [
        {"run.json": '{"lr": 0.1}', "config.json": "{}", "checkpoints/step-1/last.pt": "theirs"},
        {"run.json": '{"format": 1, "id": 7}', "results.json": "{}", "model.safetensors": "theirs"},
        {"run.json": "not JSON"},
        {".input": "theirs", "report.html": "theirs"},
        {".staging/notes.txt": "theirs"},
        {".photos/a.jpg": "theirs"},
        {"survey.npz": "theirs"},
    ],
)
def test_someone_elses_folder_is_refused_untouched(photos, tmp_path, files):
    for name, content in files.items():
        (file := tmp_path / "theirs" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    before = snapshot(tmp_path / "theirs")
    with pytest.raises(TaxoscopeError, match="give --run a new folder|is not a run"):
        discover(photos, tmp_path / "theirs")
    assert snapshot(tmp_path / "theirs") == before


def test_a_users_files_outlive_an_unfinished_round(photos, run):
    for name in ("results.json", ".answers.npz"):
        (run / name).unlink()
    (run / "checkpoints/step-3").mkdir(parents=True)
    (run / "checkpoints/notes.txt").write_text("mine")
    picture(photos / "new.jpg", 50)
    discover(photos, run)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["notes.txt"]


def test_a_second_command_is_refused_while_the_first_works(photos, run):
    with run_lock(DiscoveryRun(run)), pytest.raises(TaxoscopeError, match="Another `discover` is working"):
        discover(photos, run)


def test_the_level_of_folders_goes_on_under_edits(tmp_path):
    photos, run = make_photos(tmp_path / "photos/station").parent, tmp_path / "run"
    before = discover(photos, run, label_level=2)
    edit(run / "assignments.csv", {"station/heron/IMG0.jpg": "egret"})
    assert discover(photos, run) == before | {"station/heron/IMG0.jpg": "egret"} != before
