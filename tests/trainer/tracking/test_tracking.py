import json
import os
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from forked import forked
from helpers import BIN, command, losses, reached, start, train_arguments, training_lines, wait_until

from taxoscope.records.run import Run
from taxoscope.storage import checksum
from taxoscope.trainer.tracking.points import Points


def client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def mirrored_runs(uri):
    store = client(uri)
    return store.search_runs([store.get_experiment_by_name("taxoscope").experiment_id])


def history(uri, run, name):
    return sorted((point.step, point.value) for point in client(uri).get_metric_history(run.info.run_id, name))


def another(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "results.json"))
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(record | {"id": uuid.uuid4().hex}))
    return copy


@contextmanager
def mlflow_server(folder, port):
    arguments = ["server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen([BIN / "mlflow", *arguments], cwd=folder, env=environment, start_new_session=True)

    def answers():
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.RequestException:
            return False

    try:
        wait_until(answers, pause=0.5)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_mlflow_keeps_one_run_across_a_signal_and_another_rank_count(digits, tmp_path, monkeypatch):
    run, uri = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db"
    arguments = train_arguments(digits, run, {"tracking.enabled": True, "train.steps": 100, "method.sweep_every": 0})
    process = start(*arguments)
    reached(run, 3, process)
    os.killpg(process.pid, signal.SIGTERM)  # the whole job, mirror included
    output = process.communicate()[0]
    assert process.returncode == 75, output
    assert [found.info.status for found in mirrored_runs(uri)] == ["KILLED"]
    shutil.rmtree(run / "checkpoints")  # so that steps which MLflow already has are done again

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    forked(*arguments, count=2, env={"SLURM_JOB_ID": "41"})
    command("sync", run)
    (found,) = mirrored_runs(uri)
    assert found.info.status == "FINISHED"
    steps, values = zip(*history(uri, found, "loss"), strict=True)
    assert steps == tuple(range(1, 101)) and values[:3] + values[-5:] == pytest.approx(
        [losses(run)[step] for step in (1, 2, 3, 96, 97, 98, 99, 100)], rel=1e-3
    )
    results = json.loads((run / "results.json").read_text())
    assert found.data.metrics["all"] == results["all"] and found.data.params["split_hash"] == results["split_hash"]
    assert {"loss_alignment_fine", "prototypes_used", "images_per_second", "memory_gb"} < found.data.metrics.keys()
    assert [found.data.tags[name] for name in ("ranks", "launches", "job_id")] == ["2", "2", "41"]
    pictures = {file.path for file in client(uri).list_artifacts(found.info.run_id) if file.path.endswith(".png")}
    assert pictures == {"confusion.png", "superclasses.png", "affinity_coarse.png", "affinity_fine.png"}
    assert not list((tmp_path / "elsewhere").iterdir())

    times = {point.step: point.timestamp for point in client(uri).get_metric_history(found.info.run_id, "loss")}
    assert [times[line["step"]] / 1000 for line in training_lines(run)[-5:]] == [
        line["time"] for line in training_lines(run)[-5:]
    ]
    samples = history(uri, found, "system/node0/system_memory_usage_megabytes")
    assert [step for step, _ in samples] == list(range(len(samples))) and len(samples) >= 2  # one for each launch
    (used,) = found.inputs.dataset_inputs
    assert (used.dataset.digest, json.loads(used.dataset.source)) == (
        found.data.params["data_hash"],
        {"uri": str(digits)},
    )
    model = client(uri).download_artifacts(found.info.run_id, "model.safetensors", tmp_path / "elsewhere")
    assert checksum(Path(model)) == checksum(run / "model.safetensors")


def test_lines_that_have_no_time_get_their_launchs_and_their_steps(one_rank, tmp_path):
    run = Run(another(one_rank, tmp_path / "run"))
    launches = [{"time": 100, "from_step": 0}, {"time": 500, "from_step": 20}]
    run.record_file.write_text(json.dumps(run.record() | {"launches": launches}))
    lines = [{"step": step, "loss": 1, "step_seconds": 2} for step in (10, 20, 30)] + [{"step": 30, "all": 50}]
    run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert [point.time for point in Points(run).read() if point.name != "step_seconds"] == [120, 140, 520, 520]


def test_a_nodes_gpus_are_sampled_and_a_torn_sample_is_passed_over(one_rank, tmp_path, monkeypatch):
    import torch

    from taxoscope.kernels.collectives import Ranks
    from taxoscope.trainer.ranks.group import Group
    from taxoscope.trainer.tracking.system import monitored

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '97, 1024, [N/A]'; echo '3, 512, 70.5'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (run := Run(another(one_rank, tmp_path / "run"))).system.mkdir()
    (run.system / "node0.jsonl").write_text('{"time": 17\0\n')
    with monitored(run, Group(Ranks(), torch.device("cuda"))):
        pass
    found = {point.name: point.value for point in Points(run).read() if "gpu_" in point.name and point.step == 1}
    assert len(found) == 5 and found["system/node0/gpu_0_utilization_percentage"] == 97
    assert found["system/node0/gpu_1_power_usage_watts"] == 70.5


def test_runs_are_named_by_what_differs_and_a_persons_name_stays(one_rank, tmp_path):
    from taxoscope.trainer.tracking.mlflow_logger import MlflowRun

    uri = f"sqlite:///{tmp_path}/mlflow.db"

    def add(folder, seed=0, **sections):
        run = Run(another(one_rank, tmp_path / folder))
        config = json.loads(run.config_file.read_text()) | {"seed": seed}
        run.config_file.write_text(json.dumps(config | {key: config[key] | new for key, new in sections.items()}))
        MlflowRun(run, uri)
        return {found.data.tags["folder"][-1]: found.info.run_name for found in mirrored_runs(uri)}

    assert add("a") == {"a": "digits_tida"}
    assert add("b", train={"lr": 0.1}) == {"a": "digits_tida", "b": "digits_tida train.lr=0.1"}
    (mine,) = (found for found in mirrored_runs(uri) if found.info.run_name != "digits_tida")
    client(uri).update_run(mine.info.run_id, name="the good one")
    assert add("c", seed=1) == {"a": "digits_tida seed=0", "b": "the good one", "c": "digits_tida seed=1"}
    assert add("d", method={"name": "absent.module:Uno"})["d"] == "Uno"
    foreign = client(uri).create_run(mine.info.experiment_id, tags={"folder": "z"}, run_name="not ours")
    for key in ("recipe", "split_hash", "data_hash", "classes_estimated"):
        client(uri).log_param(foreign.info.run_id, key, "mine")
    assert add("e", seed=2).items() >= {"e": "digits_tida seed=2", "z": "not ours"}.items()


def test_a_server_that_hangs_stops_nothing_and_sync_catches_up(digits, one_rank, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as silent:  # accepts, and never answers
        port = silent.getsockname()[1]
        settings = {"tracking.enabled": True, "tracking.uri": f"http://ann:secret@127.0.0.1:{port}"}
        done = forked(*train_arguments(digits, run, settings), env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "2"})
    assert losses(run) == losses(one_rank)
    assert f"taxoscope sync {run}" in done.stderr
    assert "secret" not in done.stderr + (run / "config.json").read_text()
    assert "is behind" in command("sync", run, status=1).stderr
    with mlflow_server(tmp_path, port):
        command("sync", run)
        command("sync", run)
        (found,) = mirrored_runs(uri := f"http://127.0.0.1:{port}")
        assert history(uri, found, "loss") == list(losses(run).items()) and found.info.status == "FINISHED"


def test_eight_jobs_share_a_store_whose_creation_was_killed(one_rank, tmp_path):
    runs = [another(one_rank, tmp_path / f"run{number}") for number in range(8)]
    killed = start("sync", runs[0])
    wait_until(lambda: list(tmp_path.glob(".mlflow.db.*.partial")))
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    for process in [start("sync", run) for run in runs]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert sorted(experiment.name for experiment in client(uri).search_experiments()) == ["Default", "taxoscope"]
    assert sorted(found.info.run_name for found in mirrored_runs(uri)) == [f"digits_tida ({run.name})" for run in runs]


def test_the_store_follows_its_folder_to_an_odd_path_and_outlives_a_deleted_experiment(one_rank, tmp_path):
    from taxoscope.trainer.tracking.mlflow_logger import MlflowRun
    from taxoscope.trainer.tracking.process import tracking_uri

    def send(folder):
        run = Run(folder if folder.exists() else another(one_rank, folder))
        shutil.copy(one_rank / "results.json", folder)
        logger = MlflowRun(run, uri := tracking_uri(run, run.config().tracking))
        logger.send()
        logger.mark("")
        return uri

    send(tmp_path / "runs/a")
    moved = (tmp_path / "runs").rename(tmp_path / "why? 100%25 #1")
    uri = send(moved / "b")
    runs = mirrored_runs(uri)
    assert [path.name for path in tmp_path.iterdir()] == [moved.name] and len(runs) == 2
    for run in runs:
        assert "results.json" in {file.path for file in client(uri).list_artifacts(run.info.run_id)}

    client(uri).delete_experiment(runs[0].info.experiment_id)
    (again,) = mirrored_runs(send(moved / "b"))
    assert history(uri, again, "loss") == list(losses(one_rank).items()) and again.info.status == "FINISHED"
