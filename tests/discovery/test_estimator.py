"""`CategoryDiscovery`, on features whose truth is known."""

import pickle
import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import command, unsorted_photos
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from taxoscope import CategoryDiscovery, TaxoscopeError
from taxoscope.discovery import sphere

NUMBERS = np.array([7, 2, 40, 41, 42])  # of three known classes, and then of the new ones from the larger down
SIZES = [30, 30, 30, 36, 24]


def blobs(width=64, shown=6, centres=None, seed=0):
    """Rows, labels with gaps in their numbers, and the right answer."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(5), SIZES)
    centres = 3 * np.random.default_rng(9).normal(size=(5, width)) if centres is None else np.array(centres, float)
    labelled = (truth < 3) & (np.arange(len(truth)) - truth.searchsorted(truth) < shown)
    rows = centres[truth] + 0.5 * rng.normal(size=(len(truth), centres.shape[1]))
    return rows, np.where(labelled, NUMBERS[truth], -1), NUMBERS[truth]


X, Y, TRUTH = blobs()


def changed(array, place, value):
    array = array.astype(type(value))
    array[place] = value
    return array


def test_known_classes_keep_their_numbers_and_new_rows_are_answered():
    model = CategoryDiscovery().fit(X, Y)
    assert model.labels_.tolist() == TRUTH.tolist() and model.n_categories_ == 5
    assert model.classes_.tolist() == [2, 7, 40, 41, 42] and model.confidence_[~model.unfamiliar_].min() > 0.9
    probabilities = model.predict_proba(fresh := blobs(seed=1)[0])
    assert model.predict(fresh).tolist() == model.classes_[probabilities.argmax(axis=1)].tolist() == TRUTH.tolist()
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert model.predict_proba(np.random.default_rng(2).normal(size=(20, 64))).max() < 0.5  # like no category
    assert model.unfamiliar(np.random.default_rng(2).normal(size=(20, 64))).all()
    assert model.unfamiliar(fresh).mean() < 0.2 and model.unfamiliar_.mean() < 0.05
    assert model.n_categories_range_[0] <= 5 <= model.n_categories_range_[1]


def test_a_wrong_label_is_kept():
    model = CategoryDiscovery().fit(X, changed(Y, 0, 2))
    assert (model.labels_[0], model.confidence_[0], model.predict(X[:1])[0]) == (2, 1, 2)


@pytest.mark.parametrize(
    ("rows", "labels", "truth"),
    [
        pytest.param(*blobs(centres=[[0, 0], [8, 8], [-8, 8], [16, 16], [8, -8]]), id="on one ray, and at the origin"),
        pytest.param(*blobs(centres=[[0], [8], [16], [24], [32]]), id="one column"),
        pytest.param(*blobs(shown=1), id="one label a class"),
        pytest.param(X + 1e7, Y, TRUTH, id="far from the origin"),
        pytest.param(X * 1e200, Y, TRUTH, id="huge"),
        pytest.param(X * np.random.default_rng(0).uniform(0.01, 10, (len(X), 1)), Y, TRUTH, id="of any length"),
        pytest.param(np.pad(blobs(4)[0], ((0, 0), (0, 60)), constant_values=5), Y, TRUTH, id="constant columns"),
        pytest.param(X, TRUTH, TRUTH, id="all labelled"),
    ],
)
def test_features_of_any_kind(rows, labels, truth):
    assert CategoryDiscovery().fit_predict(rows, labels).tolist() == truth.tolist()


def test_rows_of_zeros_disturb_no_others():
    model = CategoryDiscovery().fit(changed(X, [10, 100], 0.0), Y)
    assert np.flatnonzero(model.labels_ != TRUTH).tolist() in ([], [10], [100], [10, 100])
    assert np.isfinite(model.confidence_).all()


def test_more_rows_and_columns_than_set_the_scale(monkeypatch):
    monkeypatch.setattr(sphere, "_FITTED", 100)
    monkeypatch.setattr(sphere, "MOST_COLUMNS", 48)
    assert CategoryDiscovery().fit_predict(*blobs(3000)[:2]).tolist() == TRUTH.tolist()


@pytest.mark.parametrize("classes", [3, 8])
def test_a_given_count_is_obeyed(classes):
    model = CategoryDiscovery(classes).fit(X, Y)
    assert model.n_categories_ == model.predict_proba(X).shape[1] == classes
    sizes = [(model.labels_ == number).sum() for number in model.classes_[3:]]
    assert sizes == sorted(sizes, reverse=True) and len(set(model.labels_)) >= min(classes, 5)


def test_one_known_class_is_warned_of():
    with pytest.warns(UserWarning, match="count is rough"):
        found = CategoryDiscovery().fit_predict(X, np.where(Y == 7, 7, -1))
    assert adjusted_rand_score(TRUTH, found) == 1


@pytest.mark.parametrize("labels", [None, np.full(len(X), -1)])
def test_no_label_is_warned_of(labels):
    with pytest.warns(UserWarning, match="No row is labelled"):
        found = CategoryDiscovery().fit_predict(X, labels)
    assert adjusted_rand_score(TRUTH, found) == 1 and set(found) == set(range(5))


def test_the_digits_are_counted_although_each_has_several_styles():
    rows, truth = load_digits(return_X_y=True)
    model = CategoryDiscovery().fit(rows, np.where((truth < 5) & (np.arange(len(truth)) % 5 == 0), truth, -1))
    assert 9 <= model.n_categories_ <= 12 and adjusted_rand_score(truth, model.labels_) > 0.8


def test_digits_are_sorted_better_than_by_k_means_in_any_order():
    rows, truth = (part[:700] for part in load_digits(return_X_y=True))
    labels = np.where((truth < 5) & (np.arange(700) % 3 == 0), truth, -1)
    model, hidden = CategoryDiscovery(10).fit(rows, labels), labels < 0
    plain = KMeans(10, n_init=3, random_state=0).fit_predict(rows)
    assert adjusted_rand_score(truth[hidden], model.labels_[hidden]) > adjusted_rand_score(truth[hidden], plain[hidden])
    assert model.labels_[hidden].tolist() == model.predict(rows[hidden]).tolist()
    assert CategoryDiscovery(10).fit_predict(rows[::-1], labels[::-1])[::-1].tolist() == model.labels_.tolist()


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (X.tolist(), Y.tolist()),
        (X.astype(np.float16), Y.astype(float)),
        (pd.DataFrame(X).add_prefix("f"), pd.Series(Y, dtype="Int64")),
        (torch.tensor(X).bfloat16().requires_grad_(), torch.tensor(Y)),
    ],
)
def test_containers(rows, labels):
    assert CategoryDiscovery().fit(rows, labels).predict(rows).tolist() == TRUTH.tolist()


def test_it_is_a_scikit_learn_estimator():
    model = clone(CategoryDiscovery(random_state=3).set_params(classes=5).fit(X, Y))
    assert model.get_params() == {"classes": 5, "random_state": 3}
    with pytest.raises(NotFittedError):
        model.predict(X)
    pipeline = make_pipeline(StandardScaler(), model)
    assert pipeline.fit_predict(X, Y).tolist() == TRUTH.tolist()
    assert pickle.loads(pickle.dumps(pipeline)).predict_proba(X).tobytes() == pipeline.predict_proba(X).tobytes()


@pytest.mark.parametrize("random_state", [0, None, np.random.RandomState(0)])
def test_it_changes_no_global_random_state_and_not_its_input(random_state):
    def state():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), rows, labels))

    rows, labels, _ = blobs(800)
    before = state()
    CategoryDiscovery(random_state=random_state).fit(rows, labels)
    assert state() == before


@pytest.mark.parametrize(
    ("rows", "labels", "settings", "message"),
    [
        (changed(X, (3, 1), np.nan), Y, {}, "NaN or infinity in 1 of its rows, first in row 3"),
        (changed(X, (4, 0), np.inf), Y, {}, "first in row 4"),
        (X[:, 0], Y, {}, "got 1D array.*shape \\(rows, features\\)"),
        (X.reshape(-1, 8, 8), Y, {}, "dim 3.*taxoscope.embed"),
        ([[1, 2], [3]], Y, {}, "shape \\(rows, features\\)"),
        ([["a.jpg"]] * 5, Y, {}, "could not convert.*to numbers"),
        (X[:3], Y[:3], {}, "too few rows"),
        (0 * X, Y, {}, "Every row of X is the same"),
        (X, Y[1:], {}, "shape \\(149,\\), and X has 150 rows"),
        (X, changed(Y, 9, 0.5), {}, "holds 0.5"),
        (X, changed(Y, 9, np.nan), {}, "holds nan.*-1 to unlabelled"),
        (X, changed(Y, 9, -2), {}, "holds -2"),
        (X, Y, {"classes": 2}, "too few for 3 known"),
        (X, Y, {"classes": 136}, "at most 135"),
        (X, Y, {"classes": 4.5}, "classes=4.5 is not allowed"),
        (X, Y, {"random_state": "x"}, "random_state='x' is not allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(rows, labels, settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        CategoryDiscovery(**settings).fit(rows, labels)
    assert isinstance(caught.value, TaxoscopeError)


def test_other_columns_than_were_fitted_are_refused():
    frame = pd.DataFrame(X).add_prefix("f")
    with pytest.raises(TaxoscopeError, match="names should match"):
        CategoryDiscovery().fit(frame, Y).predict(frame.iloc[:, ::-1])
    with pytest.raises(TaxoscopeError, match="63 features.*expecting 64"):
        CategoryDiscovery().fit(X, Y).predict(X[:, 1:])


def test_from_photos_to_categories_without_deepspeed_mlflow_or_a_file(vit_folder, tmp_path):
    tints = unsorted_photos(tmp_path / "photos")
    before = sorted(tmp_path.rglob("*"))
    script = f"""if True:
        import sys, taxoscope
        assert "torch" not in sys.modules
        paths, features = taxoscope.embed("photos", {str(vit_folder)!r}, 32)
        labels = [-1 if "unlabelled" in path else int(path.split("/")[1][0]) for path in paths]
        print(*taxoscope.CategoryDiscovery().fit_predict(features, labels))
        assert not {{"deepspeed", "mlflow"}} & set(sys.modules)
    """
    found = command("-c", script, prefix=[sys.executable], cwd=tmp_path).stdout.split()
    assert adjusted_rand_score([tints[path] for path in sorted(tints)], found) == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("container", ["objects", "list", "text", "series", "categories"])
def test_names_give_what_numbers_do(container):
    import pandas

    truth = np.arange(90) % 3
    X = np.random.default_rng(0).normal(size=(90, 16)) + 12 * np.eye(16)[truth]
    y = [("heron", "egret")[kind] if kind < 2 and row < 24 else -1 for row, kind in enumerate(truth)]
    gaps = [None if name == -1 else name for name in y]
    given = {
        "objects": np.array(y, object),
        "list": y,
        "text": np.array(y),
        "series": pandas.Series(gaps, dtype="string"),
        "categories": pandas.Categorical(gaps),
    }
    model = CategoryDiscovery(classes=3).fit(X, given[container])
    expected = np.array(["heron", "egret", "novel-001"])[truth].tolist()
    assert model.labels_.tolist() == model.predict(X).tolist() == expected
    assert model.classes_.tolist() == ["egret", "heron", "novel-001"]
