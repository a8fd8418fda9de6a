import pytest
import torch

from taxoscope.errors import Failed, TaxoscopeError
from taxoscope.kernels.collectives import Ranks
from taxoscope.methods.method import Outcome
from taxoscope.trainer.health import Health


def watch(features, choices, settled=0):
    health = Health(["a", "b"], 4, len(choices), Ranks(), settled)
    for step in (1, 2):
        health.add(Outcome(torch.tensor([1.0, 2.0]), features, choices))
        metrics = health.check(step)
    return metrics


def test_a_constant_encoder_is_warned_of_once_and_a_healthy_one_never(capsys):
    assert watch(torch.eye(4).repeat(50, 1), torch.arange(200) % 4) == pytest.approx(
        {"loss": 3, "loss_a": 1, "loss_b": 2, "prototypes_used": 4, "feature_spread": 0.75}
    )
    watch(torch.ones(200, 4), torch.zeros(200).long(), settled=3)
    assert capsys.readouterr().err == ""
    watch(torch.ones(200, 4), torch.zeros(200).long())
    warnings = capsys.readouterr().err
    assert warnings.count("collapse at step 1") == 1 and warnings.count("3 of 4 prototypes are empty") == 1


def test_a_methods_own_metrics_are_logged_if_they_are_single_finite_numbers():
    health, outcome = Health(["a"], 4, 4, Ranks(), 9), Outcome(torch.ones(1), torch.eye(4), torch.arange(4))
    health.add(outcome._replace(metrics={"loss": torch.tensor(3), "lost": torch.tensor(torch.nan)}))
    line = health.check(1)
    assert (line["loss"], line["method_loss"]) == (1, 3) and "method_lost" not in line
    health.add(outcome._replace(metrics={"many": torch.ones(2)}))
    with pytest.raises(TaxoscopeError, match="'many'.* has 2 values"):
        health.check(2)


def test_the_first_bad_step_is_named_though_it_was_not_logged():
    health = Health(["a", "b"], 4, 4, Ranks(), 0)
    for terms in ([1.0, 1.0], [1.0, torch.inf], [torch.nan, torch.nan]):
        health.add(Outcome(torch.tensor(terms), torch.eye(4), torch.arange(4)))
    with pytest.raises(Failed, match=r"at step 49, in b\."):
        health.check(50)
