"""`--names`. A stand-in knows the four tints by name; the last test uses the real model on real photos."""

import io
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from browser import browser_page, launched
from helpers import ROOT, photo, small_discovery, table
from PIL import Image
from review_server import serving

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.discovery import pipeline
from taxoscope.discovery.review import actions, views
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.discovery.suggestions import candidates, encoder
from taxoscope.discovery.suggestions.candidates import read_candidates
from taxoscope.discovery.suggestions.matching import ancestry_by_text, check_on_known, name_chances
from taxoscope.launcher.api import export
from taxoscope.records.rounds import DiscoveryRun

CALTECH = ROOT.parent / "shared/data/caltech30.tar.gz"
HOSTILE = "=<b>ibis</b>"
TINTS = {"heron": 0, "egret": 1, HOSTILE: 2, "stork": 3}


class StandIn:
    colours = None  # of each tint

    def __init__(self, *_):
        pass

    def names(self, names):
        return torch.eye(8)[[TINTS.get(name, 7) for name in names]]

    def photos(self, shards, ids):
        colours = torch.tensor([np.mean(Image.open(io.BytesIO(own)), axis=(0, 1)).tolist() for own in shards.read(ids)])
        return F.normalize(0.1 * torch.eye(8)[torch.cdist(colours, self.colours).argmin(dim=1)] + torch.eye(8)[6])


@pytest.fixture
def discover(vit_folder, tmp_path, monkeypatch):
    """Herons and egrets have labels. In the calling process, `discover` is itself the one rank."""
    for name, tint in TINTS.items():
        for number in range(16):
            photo(
                tmp_path / "photos" / (name if tint < 2 and number < 6 else "unlabelled") / f"{tint}-{number}.png",
                number,
                tint,
            )
    examples = [next((tmp_path / "photos").glob(f"*/{tint}-0.png")) for tint in range(4)]
    monkeypatch.setattr(
        StandIn, "colours", torch.tensor([np.mean(Image.open(e), axis=(0, 1)).tolist() for e in examples])
    )
    monkeypatch.setattr(pipeline, "Encoder", StandIn)
    monkeypatch.setattr(encoder, "locate", lambda model: None)

    def run(names, file="names.txt", classes=4, **options):
        if names is not None:
            (tmp_path / file).write_text(names)
            options["names"] = tmp_path / file
        taxoscope.discover(
            tmp_path / "photos", tmp_path / "run", overrides=small_discovery(vit_folder, classes=classes), **options
        )
        return tmp_path / "run"

    return run


def suggested(run):
    """The first suggestion for each tint's category."""
    first = {row["category"]: row for row in reversed(table(run / "suggestions.csv"))}
    rows = (row for row in table(run / "assignments.csv") if row["category"] in first)
    return {
        int(row["path"].split("/")[1][0]): (first[row["category"]]["name"], first[row["category"]]["parent"])
        for row in rows
    }


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        (
            "a.txt",
            "\ufeffheron\r\n\r\n Heron \r\nunknown\r\ntench, Tinca tinca\r\n",
            {"heron": "", "tench, Tinca tinca": ""},
        ),
        ("a.csv", "heron,\negret,\n", {"heron": "", "egret": ""}),
        ("a.csv", "My list\n\nID;Name\n1;heron\n2;egret\n", {"heron": "", "egret": ""}),
        ("a.csv", "Species\nheron\n", {"heron": ""}),
        ("a.txt", "Parent\tChild\nbird\theron\n", {"heron": "bird"}),
        ("a.csv", "family,species\nArdeidae,heron\n", {"heron": "Ardeidae"}),
        ("a.csv", "kind,animal\nbird,heron\nbird,egret\n", {"egret": "bird", "heron": "bird"}),
        ("a.csv", "kind,species\nbird,heron\nbird,egret\n", {"egret": "bird", "heron": "bird"}),
        ("a.csv", "Species,Status,Count\nheron,common,3\negret,common,12\n", {"heron": "", "egret": ""}),
        ("a.csv", "Scientific name,Common_Name\nArdea cinerea,heron\n", {"heron": ""}),
        (
            "a.csv",
            "Taxon Order,Scientific Name,Family\n1,Ardea a,Ardeidae\n2,Ardea b,Ardeidae\n",
            dict.fromkeys(["Ardea a", "Ardea b"], "Ardeidae"),
        ),
    ],
)
def test_files_as_people_save_them(file, text, expected, tmp_path):
    (tmp_path / file).write_text(text, newline="")
    assert read_candidates(tmp_path / file).parents == expected


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("\n \n", None, "has no names"),
        ("".join(f"bird {n}\n" for n in range(candidates.MOST_NAMES + 1)), None, "the limit is 20,000"),
        ("heron\n", "no such folder", "open_clip_model.safetensors"),
        ("heron\n", "uninstalled", r"taxoscope\[names\]"),
    ],
    ids=["empty", "too long", "no model", "no extra"],
)
def test_a_mistake_is_refused_before_any_photo_is_read(text, model, message, tmp_path, monkeypatch):
    (tmp_path / "names.txt").write_text(text)
    photo(tmp_path / "photos/a.png", 0, 0)
    if model == "uninstalled":
        monkeypatch.setattr(encoder, "find_spec", lambda name: None)
    with pytest.raises(TaxoscopeError, match=message):
        settings = {"method.text_model": model} if model else {}
        taxoscope.discover(tmp_path / "photos", tmp_path / "run", names=tmp_path / "names.txt", overrides=settings)
    assert not (tmp_path / "run").exists()


def test_a_table_without_a_column_of_names_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("heron,3\negret,12\nstork,3\n")
    with pytest.raises(TaxoscopeError, match="Head the one to use with `name`"):
        read_candidates(tmp_path / "a.csv")


@pytest.mark.parametrize(("others", "named"), [(0.02, 1), (0.09, 0)])
def test_in_a_short_list_a_name_behind_its_synonym_must_stand_out(others, named):
    assert check_on_known(torch.tensor([[0.1, 0.12, others, others]]), torch.arange(1)).named == named


def test_none_of_these_lies_between_right_and_wrong_names():
    check = check_on_known(torch.tensor([[0.12, 0.02, 0.0], [0.0, 0.12, 0.02], [0.13, 0.0, 0.12]]), torch.arange(3))
    assert check == (2, pytest.approx(0.02 + 0.35 * 0.1))
    chances = name_chances(torch.tensor([[0.055 + np.log(3) / 100, -1], [0.05, 0.05]]), check.threshold)
    assert chances.numpy() == pytest.approx(np.array([[0.75, 0], [0, 0]]), abs=1e-3)


@pytest.mark.parametrize(("rival", "named"), [(50, 2), (1, 1)])
def test_a_synonym_may_come_first_but_not_another_class(rival, named):
    cosines = 0.1 * torch.eye(60)[:2]
    cosines[0, rival] = 0.12
    assert check_on_known(cosines, torch.arange(2)).named == named


def test_a_group_without_known_classes_is_found_by_its_name():
    tree = Taxonomy([("life", "bird"), ("bird", "heron"), ("life", "fish"), ("life", "tree")])
    texts = dict(zip(("heron", "bird", "fish", "tree"), torch.eye(4), strict=True))
    ancestry = ancestry_by_text(torch.eye(4)[[0, 2, 3]], tree, ["heron"], texts)
    assert [tree.names[1 + node] for node in ancestry[:, 1:].argmax(dim=1)] == ["bird", "fish", "tree"]
    assert ancestry[:, 0].tolist() == pytest.approx([1, 1, 1])


def test_names_are_suggested_kept_and_dropped_and_are_never_labels(discover):
    run = discover(f"heron\n{HOSTILE}\ncrane\n")
    assert suggested(run) == {2: ("'" + HOSTILE, suggested(run)[2][1])}  # The storks' name is not on the list.
    assert {row["category"] for row in table(run / "assignments.csv")} == {"heron", "egret", "novel-001", "novel-002"}
    assert "<b>=&lt;b&gt;ibis&lt;/b&gt;</b>" in (run / "report.html").read_text()
    (run.parent / "names.txt").write_text("stork\n")
    assert {tint: name for tint, (name, _) in suggested(discover(None)).items()} == {3: "stork"}
    (run.parent / "names.txt").unlink()
    assert suggested(discover(None)).keys() == {3}
    taxoscope.discover(run.parent / "photos", run, names="none")
    assert not (run / "suggestions.csv").exists() and suggested(run / "rounds/1").keys() == {2}


def test_nothing_is_suggested_if_the_known_classes_cannot_be_named(discover, monkeypatch, capsys):
    monkeypatch.setitem(TINTS, "heron", 1)
    monkeypatch.setitem(TINTS, "egret", 0)
    assert not table(discover("stork\n") / "suggestions.csv")
    assert "names only 0 of 2 of your own classes" in capsys.readouterr().err


@pytest.mark.parametrize("own_tree", [False, True])
def test_accepting_gives_the_name_and_its_place_and_can_be_undone(discover, own_tree, tmp_path):
    edges = "parent,child\nbirds,herons\nherons,heron\nherons,egret\n"
    (tmp_path / "tree.csv").write_text(edges)
    options = {"taxonomy": tmp_path / "tree.csv"} if own_tree else {}
    run = discover(edges + "birds,storks\nstorks,stork\n", "names.csv", **options)
    assert suggested(run) == {3: ("stork", "storks")}
    page = ReviewSession(DiscoveryRun(run), None)
    (old,) = (category["name"] for category in views.overview(page)["categories"] if category["suggestions"])
    assert own_tree or page.current.parent(old) == "storks"
    page.act(page.stamp, lambda current, _: actions.accept(current, old, "stork"))
    storks = [row for row in table(run / "assignments.csv") if row["category"] == "stork"]
    assert len(storks) == 16 and {(row["parent"], row["source"]) for row in storks} == {("storks", "model")}
    assert not table(run / "suggestions.csv")
    page.act(page.stamp, lambda current, _: actions.undo(current, current.said.done[-1]))
    assert suggested(run) == {3: ("stork", "storks")}


def test_a_name_under_a_known_class_hangs_no_category_there(discover):
    run = discover("parent,child\nbirds,heron\nbirds,egret\nheron,stork\n", "names.csv")
    assert suggested(run) == {3: ("stork", "birds")}


def test_two_categories_with_one_name_become_the_first_question(discover, monkeypatch):
    photos = StandIn.photos
    monkeypatch.setattr(StandIn, "photos", lambda *given: photos(*given) @ torch.eye(8)[[0, 1, 3, 3, 4, 5, 6, 7]])
    first = views.questions(ReviewSession(DiscoveryRun(discover("stork\n")), None))[0]
    assert (first["name"], {own["name"] for own in first["categories"]}) == ("stork", {"novel-001", "novel-002"})


@pytest.mark.skipif(not CALTECH.exists(), reason="needs the Caltech-101 photos in ../shared")
def test_from_a_folder_and_a_checklist_to_accepted_names_in_an_export(rank, tmp_path):
    with tarfile.open(CALTECH) as tar:
        tar.extractall(tmp_path, filter="data")
    known, new = ["lobster", "ketch", "lotus"], ["elephant", "laptop"]
    for name in known + new:
        for number, file in enumerate(sorted((tmp_path / "caltech30" / name).iterdir())[:14]):
            (folder := tmp_path / "photos" / (name if name in known and number < 5 else "unlabelled")).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(file, folder / f"{name}-{number}.jpg")
    (tmp_path / "checklist.txt").write_text("\n".join([*new, "heron", "teapot", "bicycle"]))
    options = {
        "names": tmp_path / "checklist.txt",
        "overrides": {"model.backbone": "facebook/dinov2-small", "model.image_size": 126},
    }
    rank(taxoscope.discover, tmp_path / "photos", run := tmp_path / "run", **options)
    with launched() as browser, serving(run) as server, browser_page(browser, server.address, 1360, 800) as page:
        for name in new:
            page.locator("#tree a", has_text=f"{name}?").click()
            page.locator("#suggestions button", has_text=f"Name it {name}").click()
            page.locator("main h2", has_text=name).wait_for()
    export(run, tmp_path / "sorted", format="folders")
    for name in new:
        assert {file.name.partition("-")[0] for file in (tmp_path / "sorted" / name).glob("*.jpg")} == {name}
