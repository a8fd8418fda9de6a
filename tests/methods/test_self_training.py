"""Taxoscope's own method, on features whose truth is known, and in whole runs."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forked import forked, on_ranks
from helpers import losses, photo_folder
from sklearn.metrics import adjusted_rand_score

import taxoscope
from taxoscope.data.split import Pools
from taxoscope.kernels.collectives import Ranks
from taxoscope.kernels.neighbours import nearest
from taxoscope.kernels.operators import TORCH
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.method import TEMPERATURE, Categories, Context
from taxoscope.methods.self_training import method, stream
from taxoscope.methods.self_training.guesses import Guesser
from taxoscope.methods.self_training.network import SHARPNESS, SelfTrainingNetwork
from taxoscope.methods.self_training.proposals import label_rate, propose, whitening
from taxoscope.methods.self_training.settings import SelfTrainingSettings
from taxoscope.methods.settings import ModelSettings


def draw(sizes, seed, noise=0.7):
    """The classes' centres are the same for every seed."""
    centres = torch.randn(len(sizes), 48, generator=torch.Generator().manual_seed(99))
    random = torch.Generator().manual_seed(seed)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[
        torch.randperm(sum(sizes), generator=random)
    ]
    return F.normalize(centres[truth] + noise * torch.randn(len(truth), 48, generator=random)), truth


def means_of(rows, truth, count):
    return F.normalize(torch.stack([rows[truth == label].sum(dim=0) for label in range(count)]))


def guess(rows, labels, weights, log_prior):
    neighbours = nearest(rows, 10)
    return Guesser(weights, log_prior).with_voters(rows, labels, neighbours).guess(rows, labels, neighbours)


def test_whitening_inverts_the_shrunken_scatter_within_classes():
    rows, truth = draw([50] * 4, 0)
    rows, labels = rows * torch.linspace(0.2, 3, 48), torch.where(truth < 3, truth, -1)
    scatter = sum(np.cov(rows[truth == label].T) for label in range(3))
    expected = np.linalg.inv(scatter / np.trace(scatter) * 48 + (0.3 + 48 / 147) * np.eye(48))
    found = whitening(rows, labels)
    assert (found @ found.T).numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_novel_classes_are_proposed_where_labels_are_missing(rate):
    rows, truth = draw([300] * 6 + [200, 120, 60], 0)
    given = (truth < 6) & (torch.rand(len(truth), generator=torch.Generator().manual_seed(0)) < rate)
    labels = torch.where(given, truth, -1)
    assert label_rate(given, (truth < 6).float()) == pytest.approx(rate, abs=0.03)
    centres, sizes = propose(rows, labels, nearest(rows, 20), means_of(rows, labels, 6), 3, seed=0)
    choices, _ = guess(rows, labels, 30 * centres, (sizes + 1).log())
    assert adjusted_rand_score(truth, choices) == 1 and sizes.sum() == pytest.approx(int((~given).sum()), abs=0.1)


def test_neighbours_outvote_a_classifier_that_hesitates():
    rows, truth = draw([30, 30], 0)
    labels = torch.where(torch.arange(60) % 2 == 0, truth, -1)
    choices, chances = guess(rows, labels, torch.zeros(2, 48), torch.tensor([0.0, 0.1]))
    assert choices.tolist() == truth.tolist() and (chances[labels >= 0] == 1).all() and chances.min() > 0.9


@pytest.mark.parametrize("trained_on", [1, 50])
def test_the_stream_finds_what_training_missed_in_bounded_memory(trained_on, monkeypatch):
    """Novel categories that training knew well keep their numbers."""
    monkeypatch.setattr(stream, "MOST_ROWS", 300)
    rows, truth = draw([100] * 10, 1)
    means = means_of(*draw([50] * 10, 0), 10)
    if trained_on == 1:
        means[6:] = F.normalize(means[:4] + means[1:5])
    fitted, state, chosen = stream.StreamMixture(means, means, torch.tensor([50.0] * 6 + [trained_on] * 4), 6), None, []
    for batch in rows.split(50):
        state = fitted.refit(batch, state)
        chosen.append(fitted.logits(batch, state).argmax(dim=1))
    late, named = torch.cat(chosen)[200:], 6 if trained_on == 1 else 10
    assert adjusted_rand_score(truth[200:], late) == 1 and (late == truth[200:])[truth[200:] < named].all()
    assert len(state["rows"]) == 300


def test_the_reference_sample_loses_no_class(monkeypatch):
    monkeypatch.setattr(method, "REFERENCE_IMAGES", 1000)
    labels = np.r_[np.arange(40), np.zeros(1960, int), np.full(8000, -1)]
    kept = method.reference_sample(Pools(np.arange(2000), np.arange(2000, 10_000), labels, ()), 2, seed=0)
    assert set(labels[kept]) == set(range(-1, 40)) and (kept >= 2000).sum() == pytest.approx(800, rel=0.1)


def prepared(ranks):
    """The method after `prepare`, on features that stand in for images, of which a fifth are the reference."""
    rows, truth = draw([300] * 6 + [200, 200, 200], 0)
    rows, ids = F.pad(rows, (0, 16)), np.arange(len(truth))
    labels = np.where((truth.numpy() < 6) & (ids % 2 == 0), truth.numpy(), -1)
    context = Context(9, Pools(ids[labels >= 0], ids[labels < 0], labels, tuple("abcdef")), 0, 10, 8, ranks, TORCH)
    backbone = build_backbone(ModelSettings(backbone="test_vit", image_size=32))
    built, scanned = method.SelfTraining(backbone, SelfTrainingSettings(), context), []
    built.final.embed = lambda x: F.normalize((x - built.final.centre) @ built.final.whitening)

    def scan(wanted, _):
        scanned.extend(own := wanted[ranks.share(len(wanted))])
        return [(chunk, rows[None, chunk]) for chunk in np.array_split(own, 7)]

    with mock.patch.multiple(method, REFERENCE_IMAGES=480, _QUERIES=200):
        built.prepare(scan)
    return built.state_dict() | {"truth": truth, "scanned": torch.tensor(scanned)}, built.pools


def test_the_rare_bonus_goes_by_the_logarithm_of_a_categorys_size():
    backbone, answers = build_backbone(ModelSettings(backbone="test_vit", image_size=32)), []
    network = SelfTrainingNetwork(backbone, SelfTrainingSettings(), Categories(3, ("a", "b"), None))
    network.sizes.copy_(torch.tensor([1, np.e, np.e**3]))
    for bonus in (0, 0.05):
        network.settings = SelfTrainingSettings(rare_bonus=bonus)
        answers.append(network(torch.ones(1, 3, 32, 32))["target"][0].detach() / TEMPERATURE / SHARPNESS)
    assert (answers[1] - answers[0]).tolist() == pytest.approx([0, -0.05, -0.15], abs=1e-5)


def test_images_outside_the_reference_sample_are_guessed_and_train():
    state, pools = prepared(Ranks())
    assert adjusted_rand_score(state["truth"], state["guesses"]) == 1 and state["chances"].min() > 0.9
    assert sorted(state["scanned"].tolist()) == list(range(2400)) == sorted([*pools.labelled, *pools.unlabelled])
    assert state["final.sizes"].sum() == pytest.approx(2409, abs=5)


def state_on(ranks):
    return prepared(ranks)[0]


def test_three_ranks_divide_the_preparation_and_guess_as_one():
    expected, found = state_on(Ranks()), on_ranks(state_on, 3)
    assert [len(state["scanned"]) for state in found] == pytest.approx([800] * 3, abs=2)
    for name in ("guesses", "chances", "final.prototypes", "final.means", "final.sizes"):
        torch.testing.assert_close(found[2][name], expected[name], rtol=1e-4, atol=1e-4)


def test_it_learns_alike_on_two_ranks_and_adapts_without_changing_the_run(tmp_path, vit_folder, rank, monkeypatch):
    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    data = taxoscope.pack(photo_folder(tmp_path / "in", classes=4, train=24, test=8, size=(32, 32)), tmp_path / "data")
    settings = [f"model.backbone={vit_folder}", "model.image_size=32", "split.known_classes=3", "train.steps=6"]
    settings += ["split.taxonomy=null", "train.batch_size=10", "log.every=1", "tracking.enabled=false"]
    settings += ["train.precision=fp32", "method.cache_views=1"]
    alone = rank(taxoscope.train, "cifar100_hier_taxoscope", data, tmp_path / "one", overrides=settings)
    forked("train", "cifar100_hier_taxoscope", "--data", data, "--run", tmp_path / "two", *settings, count=2)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3, abs=1e-6)
    assert alone["all"] > 90 and alone["novel"] > 85
    adapted = taxoscope.evaluate(tmp_path / "one", cumulative=True)
    assert adapted["adaptation"] == "cumulative" and adapted["all"] > 90
    assert taxoscope.evaluate(tmp_path / "one")["all"] == alone["all"]
