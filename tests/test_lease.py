"""The lock, between processes on this machine and between ones that cannot look each other up."""

import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from subprocess import PIPE, Popen

import pytest

from taxoscope import TaxoscopeError, lease
from taxoscope.storage import locked

HOLDER = """
import fcntl, pathlib, sys
from taxoscope import lease
del fcntl.flock, fcntl.lockf
lease.BEAT = 0.05
if sys.argv[2] == "elsewhere":
    lease._machine = lambda: "another-node"
with lease.locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "BEAT", 0.1)


@contextmanager
def holder(path, where):
    with Popen([sys.executable, "-c", HOLDER, path, where], stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_living_holder_is_respected_and_a_killed_one_is_not(tmp_path, monkeypatch, where):
    with holder(tmp_path / "lock", where) as process:
        with pytest.raises(TaxoscopeError, match="in use"), locked(tmp_path / "lock", "in use"):
            pass
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # nobody has collected it yet
        monkeypatch.setattr(lease, "EXPIRY", 0.5 if where == "elsewhere" else 1e9)
        with locked(tmp_path / "lock", "in use"):
            assert f" {os.getpid()} " in (tmp_path / "lock").read_text()
    assert not list(tmp_path.iterdir())


def test_a_paused_holder_keeps_the_lock_here_and_ends_if_it_lost_it_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY", 0.5)
    with holder(tmp_path / "near", "here") as near, holder(tmp_path / "far", "elsewhere") as far:
        for process in (near, far):
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        with locked(tmp_path / "far", "in use"):
            with pytest.raises(TaxoscopeError, match="in use"), locked(tmp_path / "near", "in use"):
                pass
            far.send_signal(signal.SIGCONT)
            assert far.wait(60) == 1 and b"took over" in far.stderr.read() and (tmp_path / "far").exists()


def test_a_holder_whose_lock_was_removed_ends_when_another_job_takes_it(tmp_path):
    with holder(tmp_path / "lock", "here") as first:
        (tmp_path / "lock").unlink()
        with locked(tmp_path / "lock", "in use"):
            assert first.wait(60) == 1 and b"took over" in first.stderr.read() and (tmp_path / "lock").exists()


def test_the_lock_in_a_copy_of_a_folder_holds_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY", 0.5)
    with locked(tmp_path / "lock"), locked(shutil.copy(tmp_path / "lock", tmp_path / "copy"), "in use"):
        assert (tmp_path / "lock").read_text() != (tmp_path / "copy").read_text()


def test_many_who_find_a_dead_holder_still_go_one_at_a_time(tmp_path):
    def add(_):
        with locked(tmp_path / "lock"):
            count = int((tmp_path / "count").read_text())
            time.sleep(0.001)
            (tmp_path / "count").write_text(str(count + 1))

    (tmp_path / "count").write_text("0")
    for _ in range(10):
        (tmp_path / "lock").write_text(f"taxoscope-lock {lease._machine()} {os.getpid()} earlier 0 0\n")
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(add, range(8)))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("count", "80")]


def test_an_earlier_releases_lock_gives_way_and_a_strangers_file_stays(tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "theirs").write_text("my notes")
    with (
        locked(tmp_path / "old", "in use"),
        pytest.raises(TaxoscopeError, match="Move it"),
        locked(tmp_path / "theirs"),
    ):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes"]
