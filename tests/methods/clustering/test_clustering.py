"""The clustering, on features whose truth is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.inference.naming import inherited_names, learned_taxonomy, novel_names
from taxoscope.kernels import neighbours
from taxoscope.methods.clustering import model, pipeline
from taxoscope.methods.clustering.calibration import HeldOut, calibrated
from taxoscope.methods.clustering.graph import candidates_of, knn_graph, representatives
from taxoscope.methods.clustering.mixture import e_step, m_step
from taxoscope.methods.clustering.pipeline import cluster
from taxoscope.methods.clustering.placement import ancestry_of, deepest_likely, fit_logistic
from taxoscope.methods.clustering.tuning import TUNING


def blobs(sizes, known, seed, noise=1.0):
    random = torch.Generator().manual_seed(seed)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = torch.randn(len(sizes), 64, generator=random)[truth] + noise * torch.randn(
        len(truth), 64, generator=random
    )
    shown = (truth < known) & (torch.arange(len(truth)) - torch.searchsorted(truth, truth) < 8)
    return F.normalize(features), torch.where(shown, truth, -1), truth


def assignments(features, labels, n_clusters=None):
    return cluster(features, labels, n_clusters).ranked[:, 0]


def bursts(features, labels):
    return representatives(features, labels, candidates_of(features, TUNING), TUNING).tolist()


@pytest.mark.parametrize(("classes", "known"), [(6, 3), (12, 12), (13, 12), (30, 4)])
def test_separate_classes_are_counted(classes, known):
    features, labels, truth = blobs([40] * classes, known, seed=classes)
    found = cluster(features, labels)
    assert found.estimate["classes"] == classes and adjusted_rand_score(truth, found.ranked[:, 0]) > 0.99
    assert sum(probability for _, probability in found.estimate["curve"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("n_clusters", [None, 10])
def test_a_long_tail_keeps_its_common_and_its_rare_classes(n_clusters):
    features, labels, _truth = blobs([150, 20, 60, 30, 150, 15, 80, 5, 4, 4], 4, seed=0, noise=0.8)
    found = cluster(features, labels, n_clusters)
    assert found.ranked[:, 0].bincount().tolist() == [150, 20, 60, 30, 150, 80, 15, 5, 4, 4]
    assert found.estimate["range"][0] <= 10 <= found.estimate["range"][1]


def test_a_long_tail_with_no_novel_class_has_no_new_category():
    features, labels, _ = blobs([120, 70, 40, 25, 16, 12, 10, 10], 8, seed=0, noise=1.6)
    assert len(cluster(features, labels).head.prototypes) == 8


@pytest.mark.parametrize("n_clusters", [None, 5])
def test_without_labels_there_are_still_groups(n_clusters):
    features, labels, truth = blobs([50, 30, 30, 20, 10], 0, seed=0)
    assert adjusted_rand_score(truth, assignments(features, labels, n_clusters)) == 1


def with_burst(features, labels, of, frames):
    noise = 0.01 * torch.randn(frames, features.shape[1], generator=torch.Generator().manual_seed(0))
    return torch.cat([features, F.normalize(of + noise)]), F.pad(labels, (0, frames), value=-1)


def test_a_burst_counts_once():
    features, labels, truth = blobs([40] * 6, 3, seed=0)
    found = cluster(*with_burst(features, labels, features[0].roll(1), 15))  # of something like no class
    assert len(found.head.prototypes) == 6 and len(found.memory.rows) == len(truth) + 1


def test_a_dense_class_is_no_burst():
    features, labels, truth = blobs([40] * 4, 3, seed=0)
    chain = F.normalize(features[120].lerp(features[121], torch.linspace(0, 1.5, 40)[:, None]))
    features[truth == 3] = chain
    assert bursts(features, labels) == list(range(160))


def test_a_label_stands_for_its_burst_and_no_label_is_lost():
    features, labels = with_burst(*(parts := blobs([40] * 3, 3, seed=0))[:2], parts[0][20], 3)
    labels[121], labels[122] = 0, 1
    expected = [*range(20), 122, *range(21, 120), 122, 121, 122]
    assert bursts(features, labels) == expected


def test_images_of_an_unseen_class_are_unfamiliar_and_get_little_confidence():
    features, labels, truth = blobs([100] * 8, 3, seed=0)
    seen = (truth < 6) & (torch.arange(len(truth)) % 100 < 60)
    found = cluster(features[seen], labels[seen])
    logits, unfamiliar, *_ = next(model.predictions(found.head, found.memory, features))
    confidence = logits.softmax(dim=1).amax(dim=1)
    assert unfamiliar[truth >= 6].float().mean() > 0.9 and unfamiliar[~seen & (truth < 6)].float().mean() < 0.08
    assert confidence[truth >= 6].quantile(0.9) < 0.5 and confidence[~seen & (truth < 6)].quantile(0.1) > 0.9


def test_one_rare_class_is_found_among_many_known_ones():
    features, labels, truth = blobs([40] * 15 + [5], 15, seed=0, noise=0.4)
    assert assignments(features, labels).tolist() == truth.tolist()


def test_a_new_class_is_told_from_its_known_twin_by_its_lack_of_labels():
    features, _, truth = blobs([200] * 10, 0, seed=0, noise=0.8)
    features[truth == 9] = F.normalize(features[truth == 0].roll(1, 0) + 0.75 * features[truth == 9].mean(dim=0))
    labels = torch.where((truth < 6) & (torch.arange(2000) % 4 == 0), truth, -1)
    assert adjusted_rand_score(truth, assignments(features, labels, 10)) > 0.97


def test_ample_labels_add_no_category_to_classes_that_lie_apart():
    rows, truth = map(torch.from_numpy, make_blobs(2400, 384, centers=12, cluster_std=12, random_state=0))
    labels = torch.where((truth < 6) & (torch.arange(2400) % 5 == 0), truth, -1)
    assert adjusted_rand_score(truth, assignments(F.normalize(rows.float()), labels)) > 0.99


def test_a_loose_common_class_is_no_sign_of_novelty():
    """Most unlabelled images are of the loose class, and most labelled ones of the tight ones."""
    tight, labels, _ = blobs([12] * 20, 20, seed=0, noise=0.3)
    loose, own, _ = blobs([400], 1, seed=1, noise=0.9)
    assert assignments(torch.cat([tight, loose]), torch.cat([labels, torch.where(own < 0, -1, 20)])).max() == 20


def test_confidence_ranks_the_errors_last():
    features, labels, truth = blobs([80] * 8, 5, seed=0, noise=2.4)
    found = cluster(features, labels)
    confidence, choices = found.chances[labels < 0, 0], found.ranked[labels < 0, 0]
    main = {int(choice): truth[labels < 0][choices == choice].mode().values for choice in choices.unique()}
    right = torch.stack([main[int(choice)] for choice in choices]) == truth[labels < 0]
    assert (~right).sum() > 10 and roc_auc_score(right, confidence) > 0.8
    assert all(right[confidence >= least].float().mean() > least + 0.1 for least in (0.5, 0.6))


def test_two_corrections_take_a_whole_class():
    features, labels, truth = blobs([30] * 6, 2, seed=0, noise=0.8)
    labels[[60, 61, 62]], labels[[90, 91]] = 2, 3
    assert adjusted_rand_score(truth, found := assignments(features, labels)) == 1 and (found == truth)[:120].all()


def test_a_step_of_em_is_its_equation():
    features, labels, truth = blobs([20] * 4, 2, seed=0, noise=2.5)
    graph, start = knn_graph(features, labels, candidates_of(features, TUNING), TUNING), truth.roll(7)
    mixture, expected = m_step(features, start := torch.where(labels < 0, start, labels), TUNING), labels.clone()
    centres = [F.normalize(features[start == c].sum(dim=0), dim=0) for c in range(4)]
    spread = np.mean([1 - row @ centres[c] for row, c in zip(features, start, strict=True)])
    for row in (labels < 0).nonzero()[:, 0]:

        def logit(c, row=row):
            near, rate = graph.neighbours[row], graph.label_density[start == c].mean() + graph.label_density.mean() / 10
            votes = (graph.weights[row] * (start[near] == c) * torch.where(labels[near] < 0, 1, 3)).sum()
            prior = TUNING.prior_power * (start == c).sum().log() + (votes + 1 / 4).log()
            evidence = TUNING.label_evidence * (graph.label_density[row] * rate.log() - rate)
            return features[row] @ centres[c] / (TUNING.temperature * spread) + prior + evidence

        expected[row] = max({int(start[row]), *start[graph.neighbours[row]].tolist()}, key=logit)
    assert e_step(graph, mixture, TUNING).tolist() == expected.tolist() != start.tolist()


@pytest.mark.parametrize("faiss", [True, False])
def test_cosines_with_chosen_rows(faiss, monkeypatch):
    if not faiss:
        monkeypatch.setattr(neighbours, "_faiss", lambda: None)
    rows, chosen = blobs([300], 0, seed=0)[0], (torch.arange(1200).view(300, 4) * 7 % 25)[:, 1:]
    expected = (rows @ rows[::2].T).gather(1, chosen)
    assert torch.allclose(neighbours.cosines_with(rows, rows[::2], chosen), expected, atol=1e-5)
    assert neighbours.cosines_with(rows[:0], rows, chosen[:0]).shape == (0, 3)


@pytest.mark.parametrize(("shift", "expected"), [(-2, -2), (2, 0)])
def test_hidden_labels_lower_the_confidence_to_the_truth_and_never_raise_it(shift, expected):
    random, memory = torch.Generator().manual_seed(0), cluster(*blobs([20] * 3, 2, seed=0)[:2]).memory
    odds = 7 * torch.rand(6000, generator=random) - 1
    right = torch.rand(6000, generator=random) < (1 - TUNING.label_noise) * (odds + shift).sigmoid()
    after, held_out = calibrated(memory, HeldOut(None, right, odds, None, None), TUNING)
    assert held_out.odds.numpy() == pytest.approx(odds + expected, abs=0.4)
    assert after.category_odds.numpy() == pytest.approx(memory.category_odds + expected, abs=0.4)


def test_a_slip_is_doubted_with_a_chance_below_1():
    features, labels, _ = blobs([40] * 5, 4, seed=0)
    labels[3] = 2
    rows, suggestions, chances = cluster(features, labels).doubts
    assert (rows.tolist(), suggestions.tolist()) == ([3], [0]) and 0.4 < chances[0] < 0.99


def test_every_row_counts_in_an_approximate_search(monkeypatch):
    for module in (neighbours, pipeline):
        monkeypatch.setattr(module, "EXACT_UP_TO", 1000)
    features, labels, truth = blobs([150] * 24 + [10] * 6, 12, seed=0, noise=0.7)
    assert neighbours.Index(features, exact=False).approximate
    exact, found = (neighbours.nearest(features, 5, exact=exact) for exact in (True, False))
    assert (exact[:, :, None] == found[:, None]).any(dim=2).float().mean() > 0.95
    assert adjusted_rand_score(truth, found := assignments(features, labels)) == 1 and found.max() == 29


def test_a_memory_in_blocks_answers_as_a_search_does(monkeypatch):
    features, labels, _ = blobs([40] * 5, 3, seed=0, noise=2)
    head, memory, *_ = cluster(features[::2], labels[::2])
    monkeypatch.setattr(model, "_BLOCK", 32)
    cosines = (rows := F.normalize((features - head.centre) @ head.projection)) @ head.prototypes.T
    logits = model.predict(memory, rows, head.sharpness * cosines + head.log_prior, cosines).logits
    assert torch.allclose(logits, next(model.predictions(head, memory, features)).logits, atol=1e-4)


def test_logistic_weights_are_those_of_scikit_learn():
    terms = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    outcomes = terms[:, 0] + terms[:, 1] * terms[:, 2] > 0
    expected = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(terms, outcomes).coef_[0]
    assert fit_logistic(terms, outcomes, torch.zeros(4), 2).numpy() == pytest.approx(expected, abs=1e-4)


def test_a_new_category_goes_as_deep_as_is_confident():
    kinds = {"cat": "mammal", "dog": "mammal", "oak": "plant", "fern": "plant"}
    known = tuple(f"{kind}{number}" for kind in kinds for number in range(3))
    edges = [("life", "mammal"), ("life", "plant"), *((top, kind) for kind, top in kinds.items())]
    tree, axes = Taxonomy([*edges, *((name[:-1], name) for name in known)]), torch.eye(20)
    new = torch.stack([axes[1], 0.7 * (axes[2] + axes[3]), 0 * axes[0]])
    ancestry = ancestry_of(
        tree, known, F.normalize(torch.cat([axes[:4].repeat_interleave(3, 0), new]) + 0.5 * axes[5:])
    )
    assert deepest_likely(tree, ancestry[12:], TUNING._replace(placed=0.85)) == ["dog", "plant", "life"]


def test_names_follow_their_photos_and_numbers_are_not_given_twice():
    now, before = np.array([0, 0, 0, 1, 1, 1, 2, 2]), np.array([1, 1, 0, 0, 0, -1, -1, -1])
    assert inherited_names(now, before, ["a", "b"], 3) == {0: "b", 1: "a"}
    assert novel_names(2, taken=["novel-008"], retired=["novel-006", "stork"]) == ["novel-007", "novel-009"]


@pytest.mark.parametrize("faiss", [True, False])
def test_neighbours_with_and_without_faiss(faiss, monkeypatch):
    if not faiss:
        monkeypatch.setattr(neighbours, "_faiss", lambda: None)
    features, *_ = blobs([30] * 4, 0, seed=1)
    assert neighbours.engine().startswith("Faiss" if faiss else "torch")
    assert neighbours.nearest(features, 3).tolist() == NearestNeighbors().fit(features).kneighbors(None, 3)[1].tolist()


def test_categories_that_are_like_no_group_hang_from_the_root():
    affinities = torch.tensor([[0.8, 0.1], [0.7, 0], [0, 0], [0, 0], [0, 0.9]])
    expected = [("root", "group-1"), ("group-1", "a"), ("group-1", "b"), ("root", "c"), ("root", "d"), ("root", "e")]
    assert learned_taxonomy("abcde", {"coarse": affinities}) == expected


@pytest.mark.parametrize("seed", range(6))
def test_one_slip_does_not_take_a_known_class_from_its_labels(seed):
    features, labels, truth = blobs([30] * 5, 3, seed)
    labels[29] = 3
    choices = assignments(features, labels)
    assert (choices == 3).sum() <= 2 and (choices[truth == 0] == 0).sum() >= 28


@pytest.mark.parametrize("n_clusters", [None, 9])
@pytest.mark.parametrize("seed", range(3))
def test_one_label_names_a_category_only_if_it_is_typical_of_it(seed, n_clusters):
    features, labels, truth = blobs([60] * 8, 3, seed)
    features[59] = features[59].roll(1)  # like no category
    labels[59], labels[-1] = 3, 4  # one name for that odd image, and one for class 7
    choices = assignments(features, labels, n_clusters)
    assert (choices[truth == 7] == 4).all() and (choices[truth != 0] == 3).sum() <= 2
    assert adjusted_rand_score(truth[truth != 0], choices[truth != 0]) > 0.99


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_tight_class_is_no_burst(noise):
    features, labels, truth = blobs([100] * 6, 3, seed=0, noise=0.4)
    tight = (truth == 0) | (truth >= 4)
    features[tight] = blobs([100] * 6, 3, seed=0, noise=noise)[0][tight]
    found = cluster(features, labels)
    assert adjusted_rand_score(truth, found.ranked[:, 0]) == 1 and found.unfamiliar[tight].float().mean() < 0.1


@pytest.mark.parametrize(("size", "noise"), [(4, 0.3), (20, 0.0)])
def test_small_classes_whose_labels_lie_together_are_no_bursts(size, noise):
    features, _, truth = blobs([size] * 30, 0, seed=0, noise=noise)
    labels = torch.where((truth < 20) & (torch.arange(len(truth)) % size < 2), truth, -1)
    assert adjusted_rand_score(truth, assignments(features, labels)) > 0.95


def test_with_two_categories_an_unfamiliar_row_is_still_unsure():
    features, labels, _ = blobs([60, 60, 1], 2, seed=0)
    found = cluster(features, labels, 2)
    assert found.unfamiliar[-1] and found.chances[-1, 0] < 0.5 < found.chances[:-1, 0].median()


def test_a_single_category_is_not_certain():
    features, labels, _ = blobs([60] * 3, 1, seed=0)
    assert cluster(features, labels, 1).chances[labels < 0, 0].max() < 1
