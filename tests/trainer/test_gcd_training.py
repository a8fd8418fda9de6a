"""Whole runs of SimGCD and Taxo-GCD."""

import json
from itertools import permutations

import pytest
from forked import Launch, forked
from helpers import assert_same_bits, checkpoint_tensors, command, losses, photo_folder, wait_until
from PIL import Image

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.taxonomy import Taxonomy

SMALL = {
    "model.backbone": "test_vit",
    "model.image_size": 32,
    "model.train_blocks": 1,
    "split.known_classes": 4,
    "train.batch_size": 10,
    "train.steps": 8,
    "train.lr": 0.01,
    "method.inner_lr": 0.01,
    "method.initialise": "data",
    "method.backbone_rate": 0.03,
    "method.cache_views": 2,
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
    "log.every": 1,
    "tracking.enabled": False,
}


def arguments(data, run, settings=None, recipe="cifar100_hier_taxogcd"):
    return ["train", recipe, "--data", data, "--run", run, *(f"{k}={v}" for k, v in (SMALL | (settings or {})).items())]


def pack(folder, parents="xxyyxy"):
    photo_folder(folder / "in", classes=6, train=8, test=4, size=(32, 32))
    (folder / "tree.csv").write_text("parent,child\n" + "".join(f"{p},class{n:02d}\n" for n, p in enumerate(parents)))
    return taxoscope.pack(folder / "in", folder / "data", taxonomy=folder / "tree.csv")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unbroken(once):
    return once("taxogcd", lambda folder: forked(*arguments(pack(folder), folder / "run")))


def test_results_the_placed_tree_and_adaptation(unbroken, capsys):
    run = unbroken / "run"
    results = json.loads((run / "results.json").read_text())
    assert results["protocol"] == "taxogcd" and results["all"] > 80 and results["cpb"] > 30
    placed = Taxonomy.read(run / "taxonomy.csv")
    assert sorted(placed.leaves) == ["class00", "class01", "class02", "class03", "novel-001", "novel-002"]
    before = {path: path.read_bytes() for path in run.glob("*.*")}
    assert taxoscope.evaluate(run) == results
    assert "Trunk cache" in capsys.readouterr().err
    assert json.loads(forked("eval", run, "--adapt", "--json").stdout)["adaptation"] == "per_batch"
    assert taxoscope.evaluate(run, cumulative=True)["adaptation"] == "cumulative"
    assert {path: path.read_bytes() for path in run.glob("*.*")} == before


def test_a_killed_run_resumes_to_the_same_bits_wherever_the_novel_leaves_are(unbroken, tmp_path):
    words = arguments(pack(tmp_path, parents="xxyyyx"), run := tmp_path / "run")
    with Launch(*words):
        wait_until(lambda: list(run.glob("checkpoints/step-*")))
    assert "0.00 GB is new" in command(*words).stderr
    assert_same_bits(checkpoint_tensors(run, 8), checkpoint_tensors(unbroken / "run", 8))


def test_two_uneven_ranks_under_zero_2_give_the_same_losses(unbroken, tmp_path):
    forked(*arguments(unbroken / "data", tmp_path / "run", {"train.zero_stage": 2}), count=2)
    assert losses(tmp_path / "run") == pytest.approx(losses(unbroken / "run"), rel=1e-3)


def test_the_cache_holds_the_trunks_normalised_output_for_the_evaluations_view(unbroken, tmp_path):
    import numpy as np
    import torch

    from taxoscope.inference.stored import load_model
    from taxoscope.kernels.collectives import Ranks
    from taxoscope.trainer.inputs import make_loader
    from taxoscope.trainer.job import reopen
    from taxoscope.trainer.trunk_cache import TrunkCache

    job, (model, _) = reopen(unbroken / "run", None), load_model(unbroken / "run/model.safetensors")
    loader, ids = make_loader(job, torch.device("cpu"), Ranks()), np.arange(5, 15)
    ((_, images),) = loader.scan(ids, ("centre",), "x")
    (stored := TrunkCache(loader, model.backbone, 2)).fill([(ids, 2)])
    loader.cached = stored.open()
    ((_, (centre, first, second)),) = loader.scan(ids, ("centre", "weak", "weak"), "x")
    tokens = model.backbone.network((images[0] - model.backbone.mean) / model.backbone.std)
    expected = torch.cat([tokens[:, :1], torch.nn.functional.layer_norm(tokens, [64], eps=1e-6)], dim=1)
    torch.testing.assert_close(centre.float(), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(model(centre), model(images[0]), atol=1e-3, rtol=0)
    assert [torch.equal(c, f) + torch.equal(c, s) for c, f, s in zip(centre, first, second, strict=True)] == [1] * 10


@pytest.mark.parametrize(
    ("recipe", "settings", "terms"),
    [
        ("cifar100_simgcd", {"method.cache_views": 0}, "contrast distil entropy supcon label"),
        (
            "cifar100_lt_taxogcd",
            {
                "method.labelled_only": True,
                "method.meta": "first_order",
                "method.tree_head": "shared",
                "method.supcon_weight": 0,
            },
            "contrast distil entropy label node",
        ),
    ],
)
def test_switches(rank, unbroken, tmp_path, recipe, settings, terms):
    rank(taxoscope.train, recipe, unbroken / "data", tmp_path / "run", overrides=SMALL | settings | {"train.steps": 2})
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert [name.removeprefix("loss_") for name in line if name.startswith("loss_")] == terms.split()


def coarse_accuracy(run, parents):
    """Of the stored model, by trying every way to give the parents x and y one of three coarse prototypes each."""
    import torch

    from taxoscope.inference.stored import load_model
    from taxoscope.kernels.collectives import Ranks
    from taxoscope.trainer.inputs import make_loader
    from taxoscope.trainer.job import reopen

    job, (model, _) = reopen(run, None), load_model(run / "model.safetensors")
    ((_, (images,)),) = make_loader(job, torch.device("cpu"), Ranks()).scan(job.split.scored, ("centre",), "x")
    chosen = model(images)["coarse"].argmax(dim=1).tolist()
    pairs = [(parents[label], prototype) for label, prototype in zip(job.split.truth, chosen, strict=True)]
    return 100 * max(pairs.count(("x", x)) + pairs.count(("y", y)) for x, y in permutations(range(3), 2)) / len(pairs)


def test_tida_is_scored_against_a_given_tree_and_cannot_adapt(rank, unbroken, tmp_path):
    settings = {"train.steps": 30, "train.batch_size": 16, "tracking.enabled": False}
    results = rank(taxoscope.train, "digits_tida", unbroken / "data", tmp_path / "run", overrides=settings)
    assert results["coarse_accuracy"] == pytest.approx(rank(coarse_accuracy, tmp_path / "run", "xxyyxy"))
    assert results["near_leaf_accuracy_seen"] == 100
    with pytest.raises(TaxoscopeError, match="no test-time adaptation"):
        taxoscope.evaluate(tmp_path / "run", adapt=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no leaf for the classes '0', '1'"),
        ({"split.taxonomy": "null"}, "needs a taxonomy"),
        ({"split.taxonomy": "null", "train.batch_size": 1}, "less than one image"),
        ({"method.cache_views": 1}, "method.cache_views=1"),
        ({"method.node_wieght": 1}, "Did you mean method.node_weight"),
        ({"method.name": "other"}, "method.name=other"),
    ],
)
def test_bad_input(digits, tmp_path, settings, message):
    with pytest.raises(TaxoscopeError, match=message):
        taxoscope.train("cifar100_hier_taxogcd", digits, tmp_path / "run", overrides=SMALL | settings)


def test_a_partly_labelled_folders_new_category_is_placed_by_its_own_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, red, blue) in enumerate([("red", 200, 0), ("blue", 0, 200), ("unlabelled", 200, 60)] * 8):
        (tmp_path / "in" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (red, seed, blue)).save(tmp_path / f"in/{name}/{seed}.png")
    (tmp_path / "tree.csv").write_text("parent,child\nwarm,red\ncold,blue\n")
    settings = {"classes": 3, "split.taxonomy": "tree.csv", "split.protocol": "gcd"}
    done = forked(*arguments(taxoscope.pack("in", "data"), "run", settings))
    assert "has random weights" in done.stderr
    assert ("warm", "novel-001") in Taxonomy.read(tmp_path / "run/taxonomy.csv").edges
    (tmp_path / "tree.csv").unlink()
    assert taxoscope.evaluate("run")["images"] == 0
