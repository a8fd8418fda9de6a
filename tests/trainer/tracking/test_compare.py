import csv
import json
import shutil
import sys

import pytest
from helpers import command
from typer.testing import CliRunner

from taxoscope import TaxoscopeError
from taxoscope.data.lists import LISTS
from taxoscope.launcher import api
from taxoscope.launcher.cli import app
from taxoscope.trainer import recipes
from taxoscope.trainer.tracking.departures import BENCHMARKS

CIFAR100 = {"classes": 100, "split.known_classes": 50}
CIFAR100_SPLIT = {"labelled": 2500, "unlabelled": 47500, "scored": 10000}


def change(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def make_run(one_rank, tmp_path):
    def make(name, recipe, overrides, split=CIFAR100_SPLIT, **results):
        """As if it had trained on CIFAR-100."""
        run = shutil.copytree(one_rank, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))
        (run / "config.json").write_text(recipes.load(recipe, CIFAR100, overrides).model_dump_json())
        change(run / "run.json", split=json.loads((run / "run.json").read_text())["split"] | split)
        change(run / "results.json", **results)
        return run

    return make


def printed(*words):
    return CliRunner().invoke(app, ["compare", *map(str, words)], catch_exceptions=False).stdout


def names(*runs):
    return [pool["name"] for pool in api.compare(*runs)]


def test_seeds_are_pooled_and_other_differences_are_shown(make_run):
    runs = [
        make_run(f"s{seed}", "cifar100_tida", {"seed": seed, "train.steps": 9, "log.every": seed + 1}, all=score)
        for seed, score in enumerate([60.0, 62.0, 67.0])
    ]
    runs.append(make_run("slow", "cifar100_tida", {"train.steps": 9, "train.lr": 0.1}, all=50.0))
    pooled, alone = json.loads(command("compare", *runs, runs[0], "--json").stdout)
    assert (pooled["count"], pooled["seeds"], pooled["all"]) == (
        3,
        [0, 1, 2],
        {"mean": 63, "std": pytest.approx(13**0.5)},
    )
    assert (pooled["differs"], alone["differs"]) == ({"train.lr": 0.5}, {"train.lr": 0.1})
    assert (pooled["name"], alone["name"]) == ("cifar100_tida", "cifar100_tida train.lr=0.1")
    assert (pooled["published"]["all"], alone["departures"]) == (65.3, ["train.steps", "train.lr"])
    table = printed(*runs)
    (runs[0].parent / "mlartifacts").mkdir()
    assert api.compare(runs[0].parent) == api.compare(*sorted(runs[0].parent.iterdir())) != []
    assert "63.0 ± 3.6" in table and "65.3 / 73.3 / 56.6 †" in table
    assert "- † cifar100_tida departs from the published setting in train.steps.\n" in table


def test_protocols_are_never_pooled(make_run):
    runs = make_run("a", "digits_tida", {}), make_run("b", "digits_tida", {}, protocol="gcd")
    with pytest.raises(TaxoscopeError, match=r"different protocols.*ossl.*gcd"):
        api.compare(*runs)


def test_a_name_has_what_differs_and_what_its_recipe_does_not_already_say(make_run, tmp_path):
    tida, trssl = make_run("a", "cifar100_tida", {}), make_run("b", "cifar100_trssl", {})
    assert names(tida, trssl) == ["cifar100_tida", "cifar100_trssl"]
    assert "- The rows also differ in train.lr." in printed(tida, trssl)
    flat = make_run("c", "cifar100_tida", {"method.fine": 0, "method.align_coarse": False})
    assert names(flat, trssl) == ["cifar100_tida method.align_coarse=false method.fine=0", "cifar100_trssl"]
    (own := tmp_path / "own.yaml").write_text("extends: cifar100_tida")
    assert names(make_run("d", own, {}), make_run("e", own, {"train.lr": 1}), trssl)[:2] == [
        "own train.lr=0.5",
        "own train.lr=1",
    ]
    change(tida / "run.json", data="/shards/cifar")
    change((other := make_run("f", "cifar100_tida", {})) / "run.json", data="/shards/blurred", data_hash="f" * 16)
    assert names(tida, other) == ["cifar100_tida data=cifar", "cifar100_tida data=blurred"]


def test_an_outside_method_is_named_for_its_class_and_is_not_imported(make_run, tmp_path, monkeypatch):
    (tmp_path / "swapped.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    runs = [make_run(name, "digits_tida", {}) for name in "abc"]
    for run, heads in zip(runs[1:], (1, 4), strict=True):
        change(run / "config.json", method={"name": "swapped:Uno", "heads": heads})
    assert names(*runs[:2]) == ["digits_tida", "Uno"]
    assert names(*runs) == ["digits_tida", "Uno method.heads=1", "Uno method.heads=4"]
    assert "swapped" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "split", "expected"),
    [
        ({"seed": 3, "train.zero_stage": 2, "method.prior": "uniform"}, {}, []),  # that prior is the paper's
        ({"model.backbone": "resnet50", "model.pretrained": True}, {}, ["model.backbone", "model.pretrained"]),
        ({"split.known_classes": 80, "split.seed": 1}, {}, ["split.known_classes", "split.seed"]),
        ({"classes": 120}, {}, ["classes"]),
        ({"split.per_class": 100}, {"labelled": 500, "unlabelled": 9500}, ["split.per_class"]),
        ({}, {"unlabelled": 20000}, ["data"]),
        ({}, {"scored": 360}, ["data"]),
    ],
)
def test_departures_are_named_in_every_format_under_any_recipes_name(make_run, tmp_path, overrides, split, expected):
    (own := tmp_path / "own.yaml").write_text("extends: cifar100_tida")
    run = make_run("run", own, overrides, CIFAR100_SPLIT | split)
    assert api.compare(run)[0]["departures"] == expected
    (row,) = csv.DictReader(printed(run, "--format", "csv").splitlines())
    assert row["departures"] == ", ".join(expected)
    for style in ("markdown", "latex"):
        notes = printed(run, "--format", style).replace(r"\_", "_")
        assert f"setting in {', '.join(expected)}." in notes if expected else "depart" not in notes


def test_departures_that_no_key_shows(make_run):
    tailed = {"labelled": 5000, "unlabelled": 5847, "scored": 10000}
    plain = make_run("a", "cifar100_lt_taxogcd", {"split.known_classes": 80}, tailed)
    assert api.compare(plain)[0]["departures"] == [
        "method.contrast_temperature",
        "method.supcon_temperature",
        "method.labelled_only",
        "adaptation",
    ]
    for name, expected in (("tida", []), ("gcd", ["data"])):
        known = (LISTS / f"imagenet100_{name}.txt").read_text().split()[:50]
        run = make_run(name, "imagenet100_tida", {}, {"known": known, "scored": 5000})
        assert api.compare(run)[0]["departures"] == expected
    assert "may depart" in printed(make_run("b", "cifar100_tida", {"published.source": "My own paper"}))


def test_every_published_recipes_data_set_is_described():
    published = [name for name in recipes.names() if recipes.packaged(name).published]
    assert {name if name in BENCHMARKS else name.rpartition("_")[0] for name in published} == BENCHMARKS.keys()


@pytest.fixture
def two_rows(make_run):
    tree = {"near_leaf_accuracy": 80.0, "hierarchical_accuracy": 70.0, "cpb": 60.0}
    runs = [
        make_run(f"s{seed}", "digits_tida", {"seed": seed}, all=score, seen=90.0, novel=score / 2, **tree)
        for seed, score in enumerate([60.0, 62.0, 67.0])
    ]
    odd = {"recipe": "=a_b & 5% [x]|\\y\x1b\n_z--", "method.fine": 1}
    return [*runs, make_run("odd", "digits_tida", odd, all=50.0, seen=75.25, novel=None)]


def test_latex_is_a_booktabs_table_in_which_users_text_stays_text(two_rows):
    lines = [" ".join(line.split()) for line in printed(*two_rows, "--format", "latex").splitlines()]
    assert lines[3:] == [
        r"\begin{tabular}{lccccccc}",
        r"\toprule",
        r"Method & Runs & All & Seen & Novel & Near-leaf & Hierarchical & CPB \\",
        r"\midrule",
        r"digits\_tida & 3 & 63.0 $\pm$ 3.6 & 90.0 $\pm$ 0.0 & 31.5 $\pm$ 1.8 & "
        r"80.0 $\pm$ 0.0 & 70.0 $\pm$ 0.0 & 60.0 $\pm$ 0.0 \\",
        r"=a\_b \& 5\% {[}x{]}\textbar{}\textbackslash{}y\textbackslash{}x1b \_z-{}- & 1 & 50.0 & 75.2 & & & & \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]


def test_markdown_escapes_users_text(two_rows):
    assert printed(*two_rows).splitlines()[3].startswith(r"| =a_b \& 5% \[x\]\|\\y\\x1b \_z-- | 1 ")


def test_csv_has_numeric_columns_and_no_formula(two_rows):
    pooled, odd = csv.DictReader(printed(*two_rows, "--format", "csv").splitlines())
    figures = [float(pooled[column]) for column in ("runs", "all_mean", "all_std", "novel_mean", "cpb_mean")]
    assert figures == pytest.approx([3, 63, 13**0.5, 31.5, 60])
    assert [odd[column] for column in ("seen_mean", "seen_std", "novel_mean")] == ["75.25", "", ""]
    assert odd["name"] == odd["recipe"] == r"'=a_b & 5% [x]|\y\x1b _z--"


@pytest.mark.parametrize(
    ("words", "message"), [("--format xlsx", "latex, markdown or csv"), ("--format csv --json", "Leave one out")]
)
def test_a_wrong_format_is_refused(one_rank, words, message):
    with pytest.raises(TaxoscopeError, match=message):
        printed(one_rank, *words.split())
