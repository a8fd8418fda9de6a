"""Which rank this process is, in the words of whichever launcher started it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # of MPICH and Intel MPI
_PMI = _HYDRA[:2]  # which srun may set as well, and which does not say who shares a node


def _slurm_tasks_here() -> int:
    """Read this node's number of tasks from a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][int(os.environ["SLURM_NODEID"])]


def _typed_in_a_shell() -> bool:
    """The shell of `srun -n 4 --pty bash` has a step's variables, but no other task runs what is typed there."""
    task = Path("/proc", os.environ.get("SLURM_TASK_PID", "self"), "cmdline")
    if "SLURM_PTY_PORT" not in os.environ or not task.exists():
        return False
    return all(word.startswith(b"-") for word in task.read_bytes().split(b"\0")[1:-1])  # it was given nothing to run


def _read(names: tuple[str, ...]) -> list[str]:
    return [os.environ[name] for name in names] if all(name in os.environ for name in names) else []


def placement() -> dict[str, str]:
    """Return torch's variables for one of several tasks of mpirun or srun, unless they are set already.

    MPI comes before Slurm, because in an allocation mpirun starts its own daemons as the tasks of a step.
    """
    if "RANK" in os.environ or _typed_in_a_shell():
        return {}
    values = _read(_OPEN_MPI) or _read(_HYDRA) or _read(_MVAPICH)
    if not values and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        values = [*_read(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")), str(_slurm_tasks_here())]
    values = values or _read(_PMI)
    return dict(zip(_TORCH, values, strict=False)) if values and int(values[1]) > 1 else {}


@contextmanager
def mpi_hidden() -> Iterator[None]:
    """Hide MPI's variables, which Accelerate and DeepSpeed believe over torch's, as under `mpirun torchrun`."""
    hidden = {name: os.environ.pop(name) for name in (*_OPEN_MPI, *_MVAPICH, *_HYDRA) if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
