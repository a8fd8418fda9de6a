"""Being started by torchrun, deepspeed, accelerate, mpirun or srun, and finding the job's other ranks."""

import hashlib
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from ..console import say
from ..errors import Failed
from ..placement import placement
from ..storage import parse_json, refresh, write_json
from ..trainer.ranks.network import LOOPBACK, roll_call

if TYPE_CHECKING:
    from torch.distributed import Store

MEETING_SECONDS = 900
_PAUSE = 0.1  # seconds between looks at the meeting's note
# These are the same on all nodes of one launch, and differ between launches.
_MPI_LAUNCH = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "I_MPI_HYDRA_UUID", "PMI_JOBID")
_SLURM_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")


def launched_ranks() -> int | None:
    """Return the number of ranks, if a launcher started this process as one of them. Its names become torch's."""
    environment = os.environ
    environment.update(placement())
    if "RANK" not in environment or "WORLD_SIZE" not in environment:
        return None
    environment.setdefault("LOCAL_RANK", "0")
    return int(environment["WORLD_SIZE"])


def signal_step(number: signal.Signals) -> None:
    """Signal every task, if this process is one of srun's. By itself, srun waits for a frozen task for ever."""
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()) and "SLURM_STEP_ID" in os.environ:
        step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["scancel", f"--signal={number.name}", step], capture_output=True, timeout=20)


def _node_address() -> str:
    """Where other nodes reach this one. Slurm's name for a node need not be a host name."""
    try:
        command = ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]]
        node = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return str(re.findall(r"NodeAddr=(\S+)", node)[0])
    except (KeyError, IndexError, OSError, subprocess.CalledProcessError):
        return socket.gethostname()


def _hydra_address() -> str:
    """MPICH names a launch only to its daemons, by the address at which they reach mpirun."""
    import psutil

    with suppress(psutil.Error):
        for parent in psutil.Process().parents() if "PMI_RANK" in os.environ else ():
            if "--control-port" in (words := parent.cmdline())[:-1]:
                return str(words[words.index("--control-port") + 1])
    return ""


def launch_name() -> str:
    """Return a name that this launch's ranks share. Slurm's comes last, since mpirun's nodes differ in their step."""
    mpi = [os.environ.get(name, "") for name in _MPI_LAUNCH] + [_hydra_address()]
    words = mpi if any(mpi) else [os.environ.get(name, "") for name in _SLURM_LAUNCH]
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16]


def _host_meeting(note: Path) -> tuple["Store", str]:
    """Listen on a port that the kernel picks, and keep rewriting `note` with it until the other ranks have come."""
    from torch.distributed import TCPStore

    count = int(os.environ["WORLD_SIZE"])
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count) and not os.environ.get("MASTER_ADDR"):
        host, port = (listener := socket.create_server((LOOPBACK, 0))).getsockname()
        store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    else:
        host = os.environ.get("MASTER_ADDR") or _node_address()
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    note.parent.mkdir(parents=True, exist_ok=True)
    if count > 1:
        say(f"Waiting for all {count} ranks to start.")
    began = time.monotonic()
    try:
        while store.add("arrivals", 0) < count - 1 and time.monotonic() - began < MEETING_SECONDS:
            write_json(note, {"host": host, "port": store.port, "time": time.time()})
            time.sleep(_PAUSE)
    finally:
        note.unlink(missing_ok=True)
    roll_call(store, "", MEETING_SECONDS, waited=time.monotonic() - began)
    return store, host


def _join_meeting(note: Path) -> tuple["Store", str]:
    """Connect to the address in `note` once that has been seen to change, which a killed job's never does."""
    from torch.distributed import TCPStore

    seen, deadline = list[bytes](), time.monotonic() + MEETING_SECONDS
    while len(set(seen)) < 2:
        if time.monotonic() > deadline:
            raise Failed(f"The first rank never wrote {note}. Put --run on a file system that all nodes share.")
        time.sleep(_PAUSE)
        with suppress(OSError):
            refresh(note.parent)
            seen.append(note.read_bytes())
    address = parse_json(seen[-1], note)
    store = TCPStore(address["host"], address["port"])
    store.add("arrivals", 1)
    roll_call(store, "", MEETING_SECONDS)
    return store, address["host"]


def meeting_place(folder: Path) -> tuple["Store", str]:
    """Return the store at which a launcher's ranks meet, and its host.

    srun and mpirun name no address. The first rank then leaves one in the run folder, which all nodes share.
    """
    import torch.distributed as dist

    environment = os.environ
    if dist.group.WORLD:  # the caller's own, or an earlier call's
        return dist.group.WORLD.get_group_store(), environment.get("MASTER_ADDR") or socket.gethostname()
    if "MASTER_ADDR" in environment and "MASTER_PORT" in environment:
        shared = next(dist.rendezvous("env://", timeout=timedelta(seconds=MEETING_SECONDS)))[0]
        store: Store = dist.PrefixStore(f"attempt {environment.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    else:
        meet = _host_meeting if environment["RANK"] == "0" else _join_meeting
        store, environment["MASTER_ADDR"] = meet(folder / f".meeting-{launch_name()}")
    if "PMI_RANK" in environment and "LOCAL_WORLD_SIZE" not in environment:  # plain PMI does not say who shares a node
        hosts, own = roll_call(store, socket.gethostname(), MEETING_SECONDS), socket.gethostname()
        before = hosts[: int(environment["RANK"])].count(own)
        environment.update(LOCAL_RANK=str(before), LOCAL_WORLD_SIZE=str(hosts.count(own)))
    return store, environment["MASTER_ADDR"]
