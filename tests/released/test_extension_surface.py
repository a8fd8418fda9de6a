"""What outside methods and users of the estimator rely on. Names are added here, and never removed."""

import inspect

import pytest

import taxoscope
from taxoscope import extend

FIELDS = {  # in order, since a caller may give them by position
    "Batch": "step rows",
    "Categories": "classes known tree",
    "Context": "classes pools seed steps batch_size ranks",
    "Crops": "count side area",
    "Outcome": "terms features choices metrics",
    "Preparation": "images",
    "Rows": "own total ids labels views crops",
    "Stream": "size views lookahead crops",
    "classification": "cosines labels ranks total",
    "distillation": "cosines temperature ranks total teacher_cosines",
    "entropy_gap": "cosines ranks total",
    "info_nce": "projections temperature ranks totals",
    "initialise_prototypes": "prototypes embed scan context",
    "sinkhorn": "scores ranks epsilon iterations prior",
    "supcon": "projections labels temperature ranks total",
    "teacher_temperature": "progress",
}
MEMBERS = {
    "Backbone": "forward passes trunk",
    "CacheSettings": "checked",
    "Classifier": "forward adapted",
    "Context": "categories",
    "Method": "Settings forward prepare preparation after_step sweep sweep_every rate_share unit_rows after_training",
    "MethodSettings": "checked",
    "Ranks": "index count gather sum mean",
    "SampleRng": "at uniform",
    "Scan": "",
}


def test_every_name_of_extend_is_listed():
    assert set(extend.__all__) == FIELDS.keys() | MEMBERS.keys()


@pytest.mark.parametrize("name", extend.__all__)
def test_extend_keeps_its_fields_and_members(name):
    kind, fields = getattr(extend, name), FIELDS.get(name, "").split()
    assert not fields or list(inspect.signature(kind).parameters)[: len(fields)] == fields
    assert [member for member in MEMBERS.get(name, "").split() if not hasattr(kind, member)] == []


def test_the_estimator_keeps_its_parameters_and_methods():
    estimator = taxoscope.CategoryDiscovery()
    assert estimator.get_params().items() >= {"classes": "auto", "random_state": 0}.items()
    assert all(callable(getattr(estimator, name)) for name in ("fit", "fit_predict", "predict", "predict_proba"))
