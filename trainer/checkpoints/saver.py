"""Saving while training goes on: the step waits only for a copy to host memory."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...data.shards.manifest import StoredFile
from ...errors import Failed
from ...methods.method import Method
from ...records.run import Run
from ...storage import flush
from ..engine import Engine
from ..ranks.group import Group
from . import format as checkpoints


class Saver:
    """Each rank writes its share of the tensors. Every rank must make the same calls."""

    def __init__(self, run: Run, method: Method, engine: Engine, group: Group, keep: int) -> None:
        self._run, self._method, self._engine, self._group, self._keep = run, method, engine, group, keep
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

        # Batch-norm statistics differ between ranks, and the first rank's are the ones that count.
        loads = np.zeros(group.ranks.count)
        buffers = {checkpoints.WEIGHTS + name for name, _ in method.named_buffers()}
        shapes = self._weights() | {
            prefix + name: p for prefix in engine.slots for name, p in method.named_parameters() if p.requires_grad
        }
        self._copies: dict[str, Tensor] = {}  # made once: fresh memory is slower to fill than to copy into
        for name, tensor in sorted(shapes.items(), key=lambda item: (item[0] not in buffers, -item[1].numel())):
            owner = 0 if name in buffers else int(loads.argmin())
            loads[owner] += tensor.numel()
            if owner == group.ranks.index:
                self._copies[name] = torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)

    def _weights(self) -> dict[str, Tensor]:
        return self._method.state_dict(prefix=checkpoints.WEIGHTS)

    def save(self, step: int) -> None:
        self.wait()
        for name, tensor in chain(self._weights().items(), self._engine.state()):
            if name in self._copies:
                self._copies[name].copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self._group.device.type == "cuda" else None
        self._pending = self._writer.submit(self._write, step, copied)

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Return when the last save is committed, or raise what went wrong with it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write_own(self, step: int) -> dict[str, Any]:
        for name, tensor in self._copies.items():
            if not np.isfinite(tensor.numpy()).all():  # NumPy, so as not to start a second team of threads
                return {"problem": f"{name} is not finite", "remedy": "Lower train.lr in a new run"}
        try:
            return checkpoints.write_shard(
                self._run.checkpoints, step, self._group.ranks.index, self._copies
            ).model_dump()
        except (OSError, SafetensorError) as error:
            return {"problem": str(error), "remedy": "Free some space, and run the same command again"}

    def _write(self, step: int, copied: torch.cuda.Event | None) -> None:
        if copied:
            copied.synchronize()
        reports = self._group.saving.exchange(self._write_own(step))

        def commit() -> None:
            folder = self._run.checkpoints
            trouble = next((report for report in reports if "problem" in report), None)
            if trouble is None:
                try:
                    flush(self._run.metrics_file)
                    shards = [StoredFile(**report) for report in reports]
                    return checkpoints.commit(folder, checkpoints.Manifest(step=step, shards=shards), self._keep)
                except OSError as error:
                    trouble = {
                        "problem": str(error),
                        "remedy": "Free some space, and run the same command again",
                    }
            checkpoints.abandon(folder, step)
            raise Failed(
                f"Cannot save step {step} in {folder}: {trouble['problem']}. "
                f"Earlier checkpoints are intact. {trouble['remedy']}."
            )

        self._group.saving.on_first(commit)
