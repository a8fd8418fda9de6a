"""The real job scripts, on a real Slurm."""

import json
import os
import re

import pytest
from cluster import cluster, missing
from foreign import timm_tars
from helpers import BIN, ROOT, command, losses, photo_folder, training_lines, wait_until

from taxoscope.data.shards import Shards


@pytest.fixture(scope="module")
def slurm():
    if reason := missing():
        pytest.skip(reason)
    with cluster() as run:
        yield run


def submit(slurm, tmp_path, *words, env=None):
    return slurm("sbatch", "--parsable", f"--output={tmp_path}/%j.out", *words, env=env)


def ending(slurm, job):
    """The final state and the number of restarts."""
    wait_until(lambda: not slurm("squeue", "-h", "-j", job), seconds=400, pause=1)
    shown = slurm("scontrol", "show", "job", job)
    return re.search(r"JobState=(\w+)", shown)[1], int(re.search(r"Restarts=(\d+)", shown)[1])


def stand_in(tmp_path, script):
    """An environment whose `taxoscope` records its arguments and then runs `script`."""
    (tmp_path / "bin").mkdir()
    record = f'(IFS="|"; echo "$SLURM_STEP_NUM_TASKS|$*") >> {tmp_path}/calls'
    (tmp_path / "bin/taxoscope").write_text(f"#!/bin/bash\n{record}\n{script}\n")
    (tmp_path / "bin/taxoscope").chmod(0o755)
    return {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}


def test_a_job_on_others_tars_is_requeued_onto_fewer_nodes_and_ends_as_one_mlflow_run(slurm, tmp_path):
    from mlflow import MlflowClient

    timm_tars(tars := tmp_path / "their tars", range(4), size=(48, 40))
    before = {path: path.stat().st_mtime_ns for path in (tars, *tars.iterdir())}  # no mode would keep root out
    run = tmp_path / "runs/$(a run)"
    sizes = ["model.image_size=32", "model.widths=[4,4,4,4]", "train.batch_size=8", "train.steps=30", "log.every=1"]
    resources = ["--nodes=2", "--gpus-per-node=0", "--cpus-per-task=1"]
    job = submit(slurm, tmp_path, *resources, "slurm/imagenet100_tida.sh", "--data", tars, "--run", run, *sizes)
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") != "PENDING", pause=0.1)
    slurm("scontrol", "update", "nodename=n2", "state=drain", "reason=maintenance")  # once requeued, the job must wait
    try:
        wait_until(lambda: losses(run) or not slurm("squeue", "-h", "-j", job), pause=0.1)
        slurm("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") in ("PENDING", ""), pause=0.5)
        slurm("scontrol", "update", f"jobid={job}", "numnodes=1-1", "numtasks=1", "numcpus=1")
        assert ending(slurm, job) == ("COMPLETED", 1), (tmp_path / f"{job}.out").read_text()
    finally:
        slurm("scontrol", "update", "nodename=n2", "state=undrain")

    assert {path: path.stat().st_mtime_ns for path in before} == before and not list(run.rglob("*.tar"))
    assert (tmp_path / f"{job}.out").read_text().count("Indexed 32 training and 8 test images") == 1
    assert [line["step"] for line in training_lines(run)] == list(range(1, 31))
    first, second = json.loads((run / "run.json").read_text())["launches"]
    assert (first["ranks"], second["ranks"], second["job_id"]) == (2, 1, job) and 0 < second["from_step"] < 30
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("taxoscope").experiment_id])
    assert found.info.status == "FINISHED" and str(tars) in found.inputs.dataset_inputs[0].dataset.source
    assert "model.safetensors" in [file.path for file in client.list_artifacts(found.info.run_id)]
    assert {f"system/node{node}/cpu_utilization_percentage" for node in (0, 1)} < found.data.metrics.keys()
    assert sorted(point.step for point in client.get_metric_history(found.info.run_id, "loss")) == list(range(1, 31))


@pytest.mark.parametrize(("flags", "ranks"), [([], 4), (["--nodes=2", "--gpus-per-node=3"], 6)])
def test_it_starts_one_rank_a_gpu_and_yields_to_sbatchs_flags(slurm, tmp_path, flags, ranks):
    environment = stand_in(tmp_path, "") | {"OVERRIDES": "seed=1 log.every=*"}
    job = submit(slurm, tmp_path, *flags, "slurm/imagenet100_tida.sh", "seed=2", env=environment)
    assert ending(slurm, job) == ("COMPLETED", 0)
    places = "--data|shards/imagenet100|--run|runs/imagenet100_tida"
    call = f"{ranks}|train|imagenet100_tida|{places}|seed=1|log.every=*|seed=2"
    assert (tmp_path / "calls").read_text().splitlines() == [call] * ranks


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ("--gpus-per-task=4", ["0,1,2,3"] * 4),
        ("--gres=gpu:2", ["0,1"] * 2),
        ("--gpus-per-node=a100:2", ["0,1"] * 2),
        ("--gpus-per-node=0 --gres=gpu:a100:2", ["0,1"] * 2),
        ("--gpus-per-node=0 --gpus=5 --nodes=2", []),
    ],
)
def test_each_rank_sees_its_nodes_gpus_however_they_were_asked_for(slurm, tmp_path, flags, seen):
    (record := tmp_path / "seen").touch()
    environment = stand_in(tmp_path, f"echo $ROCR_VISIBLE_DEVICES >> {record}")
    environment |= {"RUN": str(tmp_path / "run"), "MAX_CRASHES": "1"}
    job = submit(slurm, tmp_path, *flags.split(), "slurm/imagenet100_tida.sh", env=environment)
    assert ending(slurm, job) == ("COMPLETED" if seen else "FAILED", 0) and record.read_text().split() == seen


def test_a_job_that_asks_for_no_gpus_takes_none(slurm, tmp_path):
    environment = stand_in(tmp_path, f'echo "[${{CUDA_VISIBLE_DEVICES-unset}}]" > {tmp_path}/seen')
    environment["CUDA_VISIBLE_DEVICES"] = "0"
    job = submit(slurm, tmp_path, "--gpus-per-node=0", "slurm/imagenet100_tida.sh", env=environment)
    assert ending(slurm, job) == ("COMPLETED", 0) and (tmp_path / "seen").read_text() == "[]\n"


def test_one_rank_that_exits_2_is_not_retried_though_the_others_are_killed(slurm, tmp_path):
    script = "((SLURM_PROCID == 1)) || exec sleep 200; echo 'Error: no room.' >&2; exit 2"
    environment = stand_in(tmp_path, script) | {"RUN": str(tmp_path / "run"), "MAX_CRASHES": "2"}
    job = submit(slurm, tmp_path, "--gpus-per-node=2", "slurm/imagenet100_tida.sh", env=environment)
    assert ending(slurm, job) == ("FAILED", 0) and "ExitCode=2:0" in slurm("scontrol", "show", "job", job)
    assert (tmp_path / f"{job}.out").read_text().count("Error: no room.") == 1


@pytest.mark.parametrize(("status", "restarts"), [(1, 1), (2, 0)])
def test_a_crash_loop_stops_and_bad_input_is_not_retried(slurm, tmp_path, status, restarts):
    environment = stand_in(tmp_path, f"exit {status}") | {"RUN": str(tmp_path / "run"), "MAX_CRASHES": "2"}
    job = submit(slurm, tmp_path, "--gpus-per-node=1", "slurm/imagenet100_tida.sh", env=environment)
    assert ending(slurm, job) == ("FAILED", restarts)


def test_bad_input_on_several_ranks_is_not_retried(slurm, tmp_path):
    job = submit(slurm, tmp_path, "--gpus-per-node=2", "slurm/imagenet100_tida.sh", "--run", tmp_path / "r", "sead=1")
    assert ending(slurm, job) == ("FAILED", 0)
    assert "Did you mean seed?" in (tmp_path / f"{job}.out").read_text()


def test_a_cancelled_job_has_time_to_save_and_stays_cancelled(slurm, tmp_path):
    script = f"trap 'sleep 1; touch {tmp_path}/saved; exit 75' TERM; touch {tmp_path}/ready; sleep 200 & wait"
    job = submit(slurm, tmp_path, "--gpus-per-node=1", "slurm/imagenet100_tida.sh", env=stand_in(tmp_path, script))
    wait_until((tmp_path / "ready").exists)
    slurm("scancel", job)
    assert ending(slurm, job) == ("CANCELLED", 0) and (tmp_path / "saved").exists()


def test_the_array_gives_each_seed_its_folder(slurm, tmp_path):
    job = submit(
        slurm, tmp_path, "--array=3,5", "slurm/seeds.sh", "digits_tida", "--data=d", env=stand_in(tmp_path, "")
    )
    assert ending(slurm, job) == ("COMPLETED", 0)
    expected = [f"1|train|digits_tida|--data|d|--run|runs/digits_tida/seed-{seed}|seed={seed}" for seed in (3, 5)]
    assert sorted((tmp_path / "calls").read_text().splitlines()) == expected


@pytest.mark.parametrize(("fate", "calls"), [("crash", [0, 1, 2, 2]), ("cancel", [0, 1, 2])])
def test_the_last_task_of_an_array_answers_for_itself_alone(slurm, tmp_path, fate, calls):
    """Task 0 has finished and task 1 is running when task 2, which has the array's own number, comes to its end."""
    script = f"""cd {tmp_path}; touch began$SLURM_ARRAY_TASK_ID
case $SLURM_ARRAY_TASK_ID in
  1) until [[ -e over ]]; do sleep 0.1; done ;;
  2) [[ -e once ]] && exit 0; until [[ -e once ]]; do sleep 0.1; done; exit 1 ;;
esac"""
    words = ["slurm/seeds.sh", "r", "--data=d", f"--run={tmp_path}/runs"]
    job = submit(slurm, tmp_path, *words, env=stand_in(tmp_path, script))
    wait_until(
        lambda: len(list(tmp_path.glob("began?"))) == 3 and not slurm("squeue", "-h", "-j", f"{job}_0"), pause=0.5
    )
    slurm("scancel", f"{job}_2") if fate == "cancel" else (tmp_path / "once").touch()
    assert ending(slurm, f"{job}_2") == (("CANCELLED", 0) if fate == "cancel" else ("COMPLETED", 1))
    (tmp_path / "over").touch()
    assert [ending(slurm, f"{job}_{task}") for task in (0, 1)] == [("COMPLETED", 0)] * 2
    assert sorted(int(call[-1]) for call in (tmp_path / "calls").read_text().splitlines()) == calls


@pytest.mark.parametrize(("export", "data"), [("NONE", "shards/imagenet100"), ("DATA=x", "x")])
def test_a_job_that_exports_little_finds_the_checkouts_program(slurm, tmp_path, export, data):
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "slurm").symlink_to(ROOT / "slurm")
    (checkout / "taxoscope").mkdir()  # which srun takes for the program if it has no PATH
    (checkout / ".venv").symlink_to(tmp_path)
    stand_in(tmp_path, f"echo $CUDA_VISIBLE_DEVICES/${{PATH%%:*}} > {tmp_path}/seen")
    flags = [f"--chdir={checkout}", f"--export={export}", "--gpus-per-node=0"]
    job = submit(slurm, tmp_path, *flags, "slurm/imagenet100_tida.sh")
    assert ending(slurm, job) == ("COMPLETED", 0), (tmp_path / f"{job}.out").read_text()
    assert (tmp_path / "calls").read_text() == f"1|train|imagenet100_tida|--data|{data}|--run|runs/imagenet100_tida\n"
    assert (tmp_path / "seen").read_text() == f"/{checkout}/.venv/bin\n"


def test_a_sweep_runs_each_row_or_value_for_each_seed(slurm, tmp_path):
    environment = stand_in(tmp_path, "") | {"SEEDS": "2"}
    for array, table in (("14", "slurm/tables/tida3.txt"), ("1,2,9", "method.fine=1.5,3")):
        job = submit(slurm, tmp_path, f"--array={array}", "slurm/sweep.sh", "r", table, "--data=d", env=environment)
        assert ending(slurm, job) == ("COMPLETED", 0)
    assert sorted(call.partition("--run|")[2] for call in (tmp_path / "calls").read_text().splitlines()) == [
        "runs/r/g/seed-1|method.align_coarse=false|method.align_fine=false|seed=1",
        "runs/r/method.fine=1.5/seed-1|method.fine=1.5|seed=1",
        "runs/r/method.fine=3/seed-0|method.fine=3|seed=0",
    ]


def test_packing_imagenet100(tmp_path):
    wanted = (ROOT / "data/lists/imagenet100_tida.txt").read_text().split()
    photo_folder(tmp_path / "imagenet", names=["n00000001", *wanted], train=1, test=1, suffix="JPEG")
    (tmp_path / "imagenet/test").rename(tmp_path / "imagenet/val")
    photo_folder(tmp_path / "imagenet/test", names=[""], train=2, test=0)  # ImageNet's own has no labels
    script = ["bash", "slurm/pack_imagenet100.sh"]
    command(
        tmp_path / "imagenet", tmp_path / "out", prefix=script, cwd=ROOT, env={"PATH": f"{BIN}:{os.environ['PATH']}"}
    )
    manifest = Shards(str(tmp_path / "out")).manifest
    assert (manifest.classes, manifest.counts) == (wanted, {"train": 100, "test": 100})
