"""The survey, on features whose truth is known."""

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
from taxoscope.methods.survey import ample, novelty, rare
from taxoscope.methods.survey.bursts import representatives
from taxoscope.methods.survey.calibration import fit_logistic, fit_sharpness
from taxoscope.methods.survey.categories import answer, survey
from taxoscope.methods.survey.placement import place


def blobs(sizes, known, seed, noise=1.0):
    random = torch.Generator().manual_seed(seed)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = torch.randn(len(sizes), 64, generator=random)[truth] + noise * torch.randn(
        len(truth), 64, generator=random
    )
    shown = (truth < known) & (torch.arange(len(truth)) - torch.searchsorted(truth, truth) < 8)
    return F.normalize(features), torch.where(shown, truth, -1), truth


def surveyed(features, labels, told=None, before=None):
    return survey(features, labels, tuple(map(str, range(labels.max() + 1))), None, told, 0, before)


@pytest.mark.parametrize(("classes", "known"), [(6, 3), (12, 12), (13, 12), (30, 4)])
def test_separate_classes_are_counted(classes, known):
    features, labels, truth = blobs([40] * classes, known, seed=classes)
    found = surveyed(features, labels)
    assert found.estimate["classes"] == classes and adjusted_rand_score(truth, found.targets.argmax(dim=1)) > 0.99
    assert sum(probability for _, probability in found.estimate["curve"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("told", [None, 10])
@pytest.mark.parametrize("most_rows", [3000, 300])
def test_a_long_tail_keeps_its_common_and_its_rare_classes(told, most_rows, monkeypatch):
    monkeypatch.setattr(rare, "MOST_ROWS", most_rows)
    features, labels, _truth = blobs([150, 20, 60, 30, 150, 15, 80, 5, 4, 4], 4, seed=0, noise=0.8)
    found = surveyed(features, labels, told)
    assert found.targets.argmax(dim=1).bincount().tolist() == [150, 20, 60, 30, 150, 80, 15, 5, 4, 4]
    assert found.estimate["range"][0] <= 10 <= found.estimate["range"][1]


def test_a_long_tail_with_no_novel_class_has_no_new_category():
    features, labels, _ = blobs([120, 70, 40, 25, 16, 12, 10, 10], 8, seed=0, noise=1.6)
    assert surveyed(features, labels).targets.shape[1] == 8


@pytest.mark.parametrize("told", [None, 5])
def test_without_labels_there_are_still_groups(told):
    features, labels, truth = blobs([50, 30, 30, 20, 10], 0, seed=0)
    assert adjusted_rand_score(truth, surveyed(features, labels, told).targets.argmax(dim=1)) == 1


def with_burst(features, labels, of, frames):
    noise = 0.01 * torch.randn(frames, features.shape[1], generator=torch.Generator().manual_seed(0))
    return torch.cat([features, F.normalize(of + noise)]), F.pad(labels, (0, frames), value=-1)


def test_a_burst_counts_once():
    features, labels, truth = blobs([40] * 6, 3, seed=0)
    found = surveyed(*with_burst(features, labels, features[0].roll(1), 15))  # of something like no class
    assert found.targets.shape[1] == 6 and len(found.memory.rows) == len(truth) + 1


def test_a_dense_class_is_no_burst():
    features, labels, truth = blobs([40] * 4, 3, seed=0)
    chain = F.normalize(features[120].lerp(features[121], torch.linspace(0, 1.5, 40)[:, None]))
    features[truth == 3] = chain
    assert representatives(features, labels).tolist() == list(range(160))


def test_a_label_stands_for_its_burst_and_no_label_is_lost():
    features, labels = with_burst(*(parts := blobs([40] * 3, 3, seed=0))[:2], parts[0][20], 3)
    labels[121], labels[122] = 0, 1
    expected = [*range(20), 122, *range(21, 120), 122, 121, 122]
    assert representatives(features, labels).tolist() == expected


def test_images_of_an_unseen_class_are_unfamiliar_and_get_little_confidence():
    features, labels, truth = blobs([100] * 8, 3, seed=0)
    seen = (truth < 6) & (torch.arange(len(truth)) % 100 < 60)
    found = surveyed(features[seen], labels[seen])
    logits, unfamiliar = answer(found.head, found.memory, [features])
    confidence = logits.softmax(dim=1).amax(dim=1)
    assert unfamiliar[truth >= 6].float().mean() > 0.95 and unfamiliar[~seen & (truth < 6)].float().mean() < 0.08
    assert confidence[truth >= 6].quantile(0.95) < 0.5 and confidence[~seen & (truth < 6)].quantile(0.1) > 0.9


def test_one_rare_class_is_found_among_many_known_ones():
    features, labels, truth = blobs([40] * 15 + [5], 15, seed=0, noise=0.4)
    assert surveyed(features, labels).targets.argmax(dim=1).tolist() == truth.tolist()


@pytest.mark.parametrize("told", [None, 10])
def test_with_ample_labels_a_new_class_is_told_from_its_known_twin_by_their_lack(told, monkeypatch):
    monkeypatch.setattr(rare, "MOST_ROWS", 500)
    monkeypatch.setattr(ample, "OVERLAP", -1)
    features, _, truth = blobs([200] * 10, 0, seed=0, noise=0.8)
    features[truth == 9] = F.normalize(features[truth == 0].roll(1, 0) + 0.75 * features[truth == 9].mean(dim=0))
    labels = torch.where((truth < 6) & (torch.arange(2000) % 4 == 0), truth, -1)
    assert adjusted_rand_score(truth, surveyed(features, labels, told).targets.argmax(dim=1)) > 0.97


def test_ample_labels_add_no_category_to_classes_that_lie_apart(monkeypatch):
    monkeypatch.setattr(rare, "MOST_ROWS", 500)
    rows, truth = map(torch.from_numpy, make_blobs(2400, 384, centers=12, cluster_std=12, random_state=0))
    labels = torch.where((truth < 6) & (torch.arange(2400) % 5 == 0), truth, -1)
    assert adjusted_rand_score(truth, surveyed(F.normalize(rows.float()), labels).targets.argmax(dim=1)) > 0.99


def test_a_loose_common_class_is_no_sign_of_novelty():
    """Most unlabelled images are of the loose class, and most labelled ones of the tight ones."""
    tight, labels, _ = blobs([12] * 20, 20, seed=0, noise=0.3)
    loose, own, _ = blobs([400], 1, seed=1, noise=0.9)
    rows, labels = torch.cat([tight, loose]), torch.cat([labels, torch.where(own < 0, -1, 20)])
    assert abs(novelty._remoteness(rows, labels)) < 2
    assert novelty._remoteness(torch.cat([rows, blobs([60, 60], 0, seed=2)[0]]), F.pad(labels, (0, 120), value=-1)) > 2


def test_confidence_ranks_the_errors_last():
    features, labels, truth = blobs([80] * 8, 5, seed=0, noise=2.4)
    confidence, choices = (part[labels < 0] for part in surveyed(features, labels).targets.max(dim=1))
    main = {int(choice): truth[labels < 0][choices == choice].mode().values for choice in choices.unique()}
    right = torch.stack([main[int(choice)] for choice in choices]) == truth[labels < 0]
    assert (~right).sum() > 10 and roc_auc_score(right, confidence) > 0.8
    assert right[confidence >= 0.9].float().mean() > 0.95


def test_corrections_among_overlapping_classes_turn_no_right_answer_wrong():
    features, labels, truth = blobs([60] * 6, 6, seed=1, noise=2.6)
    before = surveyed(features, labels, 6).targets.argmax(dim=1)
    wrong = (before != truth).nonzero()[::2, 0]
    labels[wrong] = truth[wrong]
    after = surveyed(features, labels, before=before).targets.argmax(dim=1)
    assert len(wrong) > 5 and (after == truth)[before == truth].all() and (after == truth)[wrong].all()


def test_a_name_takes_its_whole_category_and_a_correction_splits_a_mixed_one():
    features, labels, truth = blobs([30] * 6, 2, seed=0, noise=0.8)
    before = torch.tensor([0, 1, 7, 1, 8, 9])[truth]  # class 3 was lost in class 1
    labels[[60, 61, 62]], labels[[90, 91]] = 2, 3
    assert surveyed(features, labels, before=before).targets.argmax(dim=1).tolist() == truth.tolist()


def test_logistic_weights_are_those_of_scikit_learn():
    terms = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    outcomes = terms[:, 0] + terms[:, 1] * terms[:, 2] > 0
    expected = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(terms, outcomes).coef_[0]
    assert fit_logistic(terms, outcomes, torch.zeros(4), 2).numpy() == pytest.approx(expected, abs=1e-4)


def test_the_temperature_that_made_the_labels_is_found():
    random = torch.Generator().manual_seed(0)
    cosines = torch.rand(4000, 10, generator=random)
    truth = (8 * cosines).softmax(dim=1).multinomial(1, generator=random)[:, 0]
    assert fit_sharpness(cosines, torch.zeros(()), truth, usual=20) == pytest.approx(8, rel=0.1)


def test_a_new_category_goes_as_deep_as_is_confident():
    kinds = {"cat": "mammal", "dog": "mammal", "oak": "plant", "fern": "plant"}
    known = tuple(f"{kind}{number}" for kind in kinds for number in range(3))
    edges = [("life", "mammal"), ("life", "plant"), *((top, kind) for kind, top in kinds.items())]
    tree, axes = Taxonomy([*edges, *((name[:-1], name) for name in known)]), torch.eye(20)
    new = torch.stack([axes[1], 0.7 * (axes[2] + axes[3]), 0 * axes[0]])
    nodes, _ = place(tree, known, F.normalize(torch.cat([axes[:4].repeat_interleave(3, 0), new]) + 0.5 * axes[5:]))
    assert [tree.names[node] for node in nodes] == ["dog", "plant", "life"]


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
    choices = survey(features, labels, tuple("abcd"), None, None, seed).targets.argmax(dim=1)
    assert (choices == 3).sum() <= 2 and (choices[truth == 0] == 0).sum() >= 28


@pytest.mark.parametrize("told", [None, 9])
@pytest.mark.parametrize("seed", range(3))
def test_one_label_names_a_category_only_if_it_is_typical_of_it(seed, told):
    features, labels, truth = blobs([60] * 8, 3, seed)
    features[59] = features[59].roll(1)  # like no category
    labels[59], labels[-1] = 3, 4  # one name for that odd image, and one for class 7
    choices = survey(features, labels, tuple("abcde"), None, told, seed).targets.argmax(dim=1)
    assert (choices[truth == 7] == 4).all() and (choices[truth != 0] == 3).sum() <= 2
    assert adjusted_rand_score(truth[truth != 0], choices[truth != 0]) > 0.99
