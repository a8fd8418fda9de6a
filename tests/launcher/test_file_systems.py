"""Runs on mounts that behave as a cluster's do.

A bindfs mount cannot delete an open file, as NFS cannot. Two mounts of one folder are two nodes whose locks do not
reach each other, as under Lustre's `localflock`.
"""

import os
import shutil
import sqlite3
import subprocess
import uuid
from contextlib import closing

import pytest
from forked import Launch, forked
from helpers import command, losses, photo_folder, start, train_arguments, wait_until

import taxoscope
from taxoscope.records.run import Run
from taxoscope.storage import write_json

NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
int lockf(int file, int operation, off_t length) { errno = ENOLCK; return -1; }
#define WITHOUT_LOCKS(name) int name(int file, int operation, ...) { \\
  va_list rest; va_start(rest, operation); void *argument = va_arg(rest, void *); va_end(rest); \\
  if (operation == F_SETLK || operation == F_SETLKW || operation == F_GETLK) { errno = ENOLCK; return -1; } \\
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, operation, argument); }
WITHOUT_LOCKS(fcntl)
WITHOUT_LOCKS(fcntl64)
"""


@pytest.fixture
def mounts(tmp_path):
    """Two mounts of `tmp_path/server`."""
    if not shutil.which("bindfs"):
        pytest.skip("needs Debian's bindfs")
    places, daemons = [tmp_path / "node0", tmp_path / "node1"], []
    (tmp_path / "server").mkdir()
    try:
        for place in places:
            place.mkdir()
            fresh = "attr_timeout=0,entry_timeout=0"  # NFS looks again whenever a file is opened, and FUSE does not
            daemons.append(
                subprocess.Popen(["bindfs", "-f", "--no-allow-other", "-o", fresh, tmp_path / "server", place])
            )
            wait_until(lambda place=place: os.path.ismount(place) or daemons[-1].poll() is not None)
            if not os.path.ismount(place):
                pytest.skip("needs permission to mount with FUSE")
        yield places
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def stored_losses(database):
    with closing(sqlite3.connect(database)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [
            count for (count,) in store.execute("SELECT count(*) FROM metrics WHERE key = 'loss' GROUP BY run_uuid")
        ]


def test_where_open_files_cannot_be_deleted_the_first_run_is_tracked_and_no_scratch_stays(mounts, tmp_path):
    data = taxoscope.pack(photo_folder(tmp_path / "photos"), mounts[0] / "shards")
    done = forked(*train_arguments(data, mounts[0] / "run", {"tracking.enabled": True, "split.known_classes": 2}))
    assert "MLflow" not in done.stderr.replace("Tracked in MLflow", "")
    assert stored_losses(tmp_path / "server/mlflow.db") == [20]
    assert not [path for path in (tmp_path / "server").rglob(".*") if path.is_dir() or "fuse" in path.name]


def test_nodes_whose_locks_do_not_reach_each_other_share_a_store_and_no_run(mounts, digits, one_rank, tmp_path):
    with Run(mounts[0] / "busy").lock(), Launch(*train_arguments(digits, mounts[1] / "busy")) as second:
        done = second.wait()
    assert done.returncode == 2 and "Another job is training" in done.stderr

    for seed in range(4):
        run = Run(
            shutil.copytree(one_rank, tmp_path / f"server/seed-{seed}", ignore=shutil.ignore_patterns("results*"))
        )
        write_json(run.record_file, run.record() | {"id": uuid.uuid4().hex})
        for step in range(21, 1001):
            run.log({"step": step, "loss": 1.0, "lr": 0.1})
    for process in [start("sync", mounts[seed % 2] / f"seed-{seed}") for seed in range(4)]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    assert stored_losses(tmp_path / "server/mlflow.db") == [1000] * 4


def test_sync_works_where_there_are_no_locks_at_all(one_rank, tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    (tmp_path / "no_locks.c").write_text(NO_LOCKS)
    command("-shared", "-fPIC", "no_locks.c", "-o", "no_locks.so", "-ldl", prefix=["gcc"], cwd=tmp_path)
    run = shutil.copytree(one_rank, tmp_path / "run")
    command("sync", run, env={"LD_PRELOAD": str(tmp_path / "no_locks.so")})
    assert stored_losses(tmp_path / "mlflow.db") == [len(losses(run))]
