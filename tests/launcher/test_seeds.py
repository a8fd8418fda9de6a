import json
import os
import signal

import numpy as np
import pytest
from forked import Launch, forked
from helpers import SHORT, losses, train_arguments

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.errors import Stopped
from taxoscope.launcher import api, local
from taxoscope.launcher.signals import handling
from taxoscope.records.run import Run
from taxoscope.trainer.tracking.process import tracking_uri

BRIEF = {"train.steps": 3}
# One rank alone is signalled, when the first seed has no step left to stop at.
LATE_SIGNAL = """
import signal
from taxoscope.trainer import training
finish = training.mark_finished
training.mark_finished = lambda *given: (RANK == 1 and signal.raise_signal(signal.SIGTERM), finish(*given))
"""


def test_a_signal_stops_all_seeds_and_the_same_command_finishes_them(digits, tmp_path):
    arguments = [*train_arguments(digits, tmp_path, BRIEF), "--seeds", "4,0"]
    with Launch(*arguments, count=2, prelude=LATE_SIGNAL) as launch:
        statuses, said = launch.wait_for_all()
    assert statuses == [75, 75], said
    first, second = runs = [Run(tmp_path / "seed-4"), Run(tmp_path / "seed-0")]
    assert first.finished and not second.started

    done = forked(*arguments)
    assert [(run.config().seed, len(run.record()["launches"])) for run in runs] == [(4, 1), (0, 1)]
    assert losses(first.folder) != losses(second.folder)
    scores = [run.results()["all"] for run in runs]
    assert done.stdout.startswith(f"All {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}  Seen ")
    assert done.stdout.endswith("over seeds 4, 0\n")
    (pool,) = api.compare(tmp_path)
    assert pool["seeds"] == [0, 4] and pool["all"]["mean"] == pytest.approx(np.mean(scores))
    assert {tracking_uri(run, run.config().tracking) for run in runs} == {f"sqlite:///{tmp_path}/mlflow.db"}


def test_without_a_launcher_a_signal_that_a_seed_outlives_stops_the_next(digits, one_rank, tmp_path, monkeypatch):
    trained = []

    def finish_despite_a_signal(task, order, count):
        trained.append(order["config"]["seed"])
        with handling(lambda _: None):
            signal.raise_signal(signal.SIGUSR1)
        os.symlink(one_rank, order["run"])

    monkeypatch.setattr(local, "run_ranks", finish_despite_a_signal)
    with pytest.raises(Stopped, match="between seeds"):
        taxoscope.train("digits_tida", digits, tmp_path, overrides=SHORT, seeds=range(2))
    assert trained == [0]
    pool = taxoscope.train("digits_tida", digits, tmp_path, overrides=SHORT, seeds=range(2))
    results = json.loads((one_rank / "results.json").read_text())
    assert trained == [0, 1] and pool["results"] == [results] * 2 and pool["all"] == {"mean": results["all"], "std": 0}


@pytest.mark.parametrize(
    ("seeds", "overrides", "message"),
    [
        ("0,x", (), "'x', which is not a seed"),
        ("0,,1", (), "'', which is not a seed"),
        ("", (), "'', which is not a seed"),
        ([-1], (), "'-1', which is not a seed"),
        ([1.5], (), "'1.5', which is not a seed"),
        ([2**63], (), "which is not a seed"),
        ([], (), "not a list of seeds"),
        (3, (), "not a list of seeds"),
        ("1, 2, 01", (), "repeats 1"),
        ("0,1", ["seed=0"], "--seeds and seed= both"),
        ([0, 1], {"seed": 2}, "--seeds and seed= both"),
    ],
)
def test_bad_seeds_are_refused_before_anything_is_written(digits, tmp_path, seeds, overrides, message):
    with pytest.raises(TaxoscopeError, match=message):
        taxoscope.train("digits_tida", digits, tmp_path / "runs", overrides=overrides, seeds=seeds)
    assert not list(tmp_path.iterdir())


def test_every_seeds_folder_is_checked_before_the_first_trains(digits, one_rank, tmp_path):
    with pytest.raises(TaxoscopeError, match="is itself a run"):
        taxoscope.train("digits_tida", digits, one_rank, seeds=[0])
    (tmp_path / "seed-1").write_text("mine")
    with pytest.raises(TaxoscopeError, match="seed-1 exists and is not a run"):
        taxoscope.train("digits_tida", digits, tmp_path, seeds=[0, 1])
    assert not (tmp_path / "seed-0").exists()
