"""SimGCD on a backbone that learns whole, from scratch."""

import pytest
from helpers import checkpoint_tensors

import taxoscope
from taxoscope import TaxoscopeError


def test_it_learns_the_digits_and_its_stored_model_scores_the_same(rank, digits, tmp_path):
    settings = {"train.steps": 200, "tracking.enabled": False}
    results = rank(taxoscope.train, "digits_simgcd", digits, run := tmp_path / "run", overrides=settings)
    assert results["seen"] > 93 and results["novel"] > 70 and "Warning" not in rank.said
    assert rank(taxoscope.evaluate, run)["all"] == results["all"]
    assert 0 < rank(taxoscope.evaluate, run, adapt=True)["all"] == pytest.approx(results["all"], abs=3)
    first, last = (checkpoint_tensors(run, step) for step in (100, 200))
    backbone = [name for name in last if "final.backbone." in name]
    assert backbone and all((first[name] != last[name]).any() for name in backbone)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.backbone=test_resnet", "batch normalisation"),
        ("method.cache_views=2", "needs a frozen trunk"),
        ("model.train_blocks=1", "no blocks or stages"),
        ("model.train_blocks=0", "whole number from 1, or all"),
    ],
)
def test_what_cannot_learn_whole_is_refused(rank, digits, tmp_path, setting, message):
    with pytest.raises(TaxoscopeError, match=message):
        rank(taxoscope.train, "digits_simgcd", digits, tmp_path / "run", overrides=[setting])
