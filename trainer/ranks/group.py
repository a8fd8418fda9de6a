"""Joining the other ranks, and agreeing with them on the host."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ...errors import BY_STATUS, TaxoscopeError, explained
from ...kernels.collectives import Ranks
from ...placement import mpi_hidden
from ..device.hardware import ranks_here, tune, usable_gpus

T = TypeVar("T")
TIMEOUT = timedelta(days=7)  # the watchdog ends a wait: torch cannot tell a stall from long work or a suspended job


class Channel:
    """Small messages between hosts, which never wait for a GPU. One thread may use a channel at a time."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.waiting = ranks, False
        self._group: Any = dist.new_group(backend="gloo", timeout=TIMEOUT) if ranks.count > 1 else None

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order. They travel as JSON, since torch's own way is a pickle."""
        if self._group is None:
            return [message]
        text = json.dumps(message).encode()
        length = torch.tensor(len(text))
        self.waiting = True
        dist.all_reduce(length, dist.ReduceOp.MAX, self._group)
        self.waiting = False
        mine = torch.frombuffer(bytearray(text.ljust(int(length))), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self._ranks.count)]
        dist.all_gather(everyone, mine, self._group)
        return [json.loads(part.numpy().tobytes()) for part in everyone]

    def vote(self, *flags: bool) -> Callable[[], list[bool]]:
        """Start finding out which flags any rank has raised. Call the result for the answer."""
        votes = torch.tensor(flags, dtype=torch.int32)
        pending = self._group and dist.all_reduce(votes, group=self._group, async_op=True)

        def count() -> list[bool]:
            if pending:
                pending.wait()
            return [bool(vote) for vote in votes.tolist()]

        return count

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank. Every rank gets its result, or raises its error."""
        message: dict[str, Any] = {}
        if self._ranks.index == 0:
            try:
                with explained():
                    message = {"result": work()}
            except TaxoscopeError as error:
                message = {"error": str(error), "status": error.status}
        message = self.exchange(message)[0]
        if "error" in message:
            raise BY_STATUS[message["status"]](message["error"])
        return message["result"]  # type: ignore[no-any-return]


class Group:
    def __init__(self, ranks: Ranks, device: torch.device, on_node: tuple[int, int] = (0, 1)) -> None:
        """`on_node` is this rank's place among its node's, and their number. A group of one needs no process group."""
        self.ranks, self.device, self.on_node, self.first = ranks, device, on_node, ranks.index == 0
        self.control, self.saving = Channel(ranks), Channel(ranks)


def collectives() -> int:
    """How many this rank has entered, in all groups. The rank that the others wait for has the fewest."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def _refuse_shared(group: Group, bound: bool) -> None:
    """srun may show each task only its own GPUs, all numbered from 0, or the same too few to all."""
    name = str(torch.cuda.get_device_properties(group.device).uuid) if bound else None
    names = [name for name in group.control.exchange(name) if name]
    if len(set(names)) < len(names):
        raise TaxoscopeError("Slurm gave several ranks the same GPU. Start one task for each GPU of a node.")


@contextmanager
def join(store: dist.Store | None) -> Iterator[Group]:
    """Meet at `store`, or else where MASTER_ADDR and MASTER_PORT say."""
    from accelerate import PartialState  # which a process that works alone is spared

    gpus, local = usable_gpus(), int(os.environ["LOCAL_RANK"])
    task = os.environ.get("SLURM_PROCID"), os.environ.get("SLURM_STEP_NUM_TASKS")
    bound = 0 < gpus < ranks_here() and task == (os.environ["RANK"], os.environ["WORLD_SIZE"])
    if gpus and local >= gpus and not bound:
        raise TaxoscopeError(f"There are more ranks than the {gpus} GPUs on this node. Start at most {gpus}.")
    device = torch.device("cuda", local % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the device's number
    tune(device)
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Accelerate would choose again
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # unused beside a store, but Accelerate asks for it
    # DeepSpeed makes the group for gradients without naming a timeout, which for NCCL then is 10 minutes.
    vars(distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    if store:
        store.set_timeout(TIMEOUT)  # NCCL's ranks wait there for the first, in each group's first collective
    if not dist.is_initialized():
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("nccl" if gpus else "gloo", timeout=TIMEOUT, world_size=count, rank=rank, store=store)
    with mpi_hidden():
        state = PartialState(cpu=not gpus)
        group = Group(Ranks(state.process_index, state.num_processes), state.device, (local, ranks_here()))
        _refuse_shared(group, bound)
        yield group
