"""Ranks that mpirun starts, which come with no RANK and no address to meet at."""

import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import missing
from forked import forked
from helpers import TAXOSCOPE, command, losses, train_arguments

from taxoscope.console import is_first_rank
from taxoscope.launcher.environment import launch_name, launched_ranks

STEP = {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "1(x2)", "NODEID": "0", "PROCID": "0", "LOCALID": "0"}
OPEN_MPI = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}
MEET = """
import os, pathlib, sys
from taxoscope.launcher.environment import launched_ranks, meeting_place
from taxoscope.trainer.ranks.network import roll_call
launched_ranks()
store, _ = meeting_place(pathlib.Path(sys.argv[1]))
assert roll_call(store, sys.argv[2], 60) == [sys.argv[2]] * 2
store.set("left " + os.environ["RANK"], "") if os.environ["RANK"] != "0" else store.wait(["left 1"])
"""


@pytest.fixture
def mpirun():
    """Open MPI's, on two ranks. Its daemon listens on every interface, so it gets a network of its own."""
    if reason := missing() or (not shutil.which("mpirun.openmpi") and "needs Debian's openmpi-bin"):
        pytest.skip(reason)
    links = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo"
    flags = "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n 2"
    return ["unshare", "--net", "sh", "-c", f'{links} && exec mpirun.openmpi {flags} "$@"', "sh"]


@pytest.mark.parametrize(
    "given",
    [
        {f"OMPI_COMM_WORLD_{name}": value for name, value in OPEN_MPI.items()},
        {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"},
    ],
)
def test_mpis_names_count_from_the_start_and_before_those_of_its_daemons_step(monkeypatch, given):
    monkeypatch.setattr(os, "environ", given | {f"SLURM_{name}": value for name, value in STEP.items()})
    assert not is_first_rank()
    assert launched_ranks() == 8
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == ["5", "1", "4"]


def test_mpirun_starts_one_job(mpirun, digits, two_ranks, tmp_path):
    arguments = train_arguments(digits, tmp_path / "run", {"train.zero_stage": 2})
    done = command(*arguments, prefix=[*mpirun, *TAXOSCOPE])
    assert done.stdout.count("OSSL protocol") == done.stderr.count("Starting on 2 x cpu") == 1
    assert losses(tmp_path / "run") == pytest.approx(losses(two_ranks), rel=1e-3)


def test_two_launches_in_one_folder_each_meet_their_own_ranks(mpirun, tmp_path):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: command("-c", MEET, tmp_path, name, prefix=[*mpirun, sys.executable]), "ab"))
    assert not list(tmp_path.iterdir())


def test_plain_pmi_ranks_pass_over_a_killed_jobs_note_and_learn_who_shares_their_node(digits, tmp_path):
    prelude = """
import socket, time
for name in "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT":
    os.environ.pop(name, None)
os.environ.update(PMI_RANK=str(RANK), PMI_SIZE="2")
time.sleep(2 * (RANK == 0))
from taxoscope.trainer import training
finish = training.store_model
training.store_model = lambda model: print(model.group.on_node, flush=True) or finish(model)
"""
    (run := tmp_path / "run").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address = {"host": "127.0.0.1", "port": stranger.getsockname()[1]}
        (run / f".meeting-{launch_name()}").write_text(json.dumps(address))
        done = forked(*train_arguments(digits, run, {"train.steps": 1}), count=2, prelude=prelude)
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert "(0, 2)" in done.stdout and "(1, 2)" in done.stdout and not list(run.glob(".meeting*"))


def test_torchs_names_rule_where_mpirun_started_one_launcher(digits, tmp_path):
    alone = {f"OMPI_COMM_WORLD_{name}": str(int("SIZE" in name)) for name in OPEN_MPI}
    done = forked(*train_arguments(digits, tmp_path / "run", {"train.steps": 1}), count=2, env=alone)
    assert "Starting on 2 x cpu" in done.stderr
