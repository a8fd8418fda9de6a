"""Joining the other ranks, and agreeing with them on the host."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from ..errors import Failed, TaxoscopeError
from ..kernels.collectives import Ranks
from .hardware import ranks_here, tune, usable_gpus

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)


class Channel:
    """Small messages between hosts, which never wait for a GPU. One thread may use a channel at a time."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._group: Any = dist.new_group(backend="gloo", timeout=TIMEOUT) if ranks.count > 1 else None

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order. They travel as JSON, since torch's own way is a pickle."""
        if self._group is None:
            return [message]
        text = json.dumps(message).encode()
        length = torch.tensor(len(text))
        dist.all_reduce(length, dist.ReduceOp.MAX, self._group)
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
                message = {"result": work()}
            except TaxoscopeError as error:
                message = {"error": str(error), "status": error.status}
        message = self.exchange(message)[0]
        if "error" in message:
            raise (Failed if message["status"] == Failed.status else TaxoscopeError)(message["error"])
        return message["result"]  # type: ignore[no-any-return]


class Group:
    def __init__(self, state: PartialState, local: int) -> None:
        self.ranks = Ranks(state.process_index, state.num_processes)
        self.device: torch.device = state.device
        self.on_node = local, ranks_here()  # this rank's place among its node's, and their number
        self.first: bool = state.is_main_process
        self.control, self.saving = Channel(self.ranks), Channel(self.ranks)


@contextmanager
def join(store: dist.Store | None) -> Iterator[Group]:
    """Meet at `store`, or else where MASTER_ADDR and MASTER_PORT say."""
    gpus, local = usable_gpus(), int(os.environ["LOCAL_RANK"])
    bound = gpus == 1 and os.environ.get("SLURM_PROCID") == os.environ["RANK"]  # srun may show a task only its own
    if gpus and local >= gpus and not bound:
        raise TaxoscopeError(f"There are more ranks than the {gpus} GPUs on this node. Start at most {gpus}.")
    device = torch.device("cuda", local % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the device's number
    tune(device)
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Accelerate would choose again
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # unused beside a store, but Accelerate asks for it
    if not dist.is_initialized():
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("nccl" if gpus else "gloo", timeout=TIMEOUT, world_size=count, rank=rank, store=store)
    yield Group(PartialState(cpu=not gpus), local)
