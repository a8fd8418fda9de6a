"""Counts the collectives of one step on two ranks, and projects from them to more GPUs.

torchrun --nproc-per-node 2 -m benchmarks.scale RECIPE ZERO_STAGE
"""

import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from taxoscope.processes import leave
from taxoscope.trainer import recipes

from .measuring import report
from .setups import real_loop

BATCH = 4
_KINDS = {"allreduce": 2, "allgather": 1, "reduce_scatter": 1}  # how often a ring passes each byte round
GPUS = (8, 16, 32, 64)
# Assumptions, none of them measured here.
STEP_SECONDS = {"cifar100_tida": 0.025, "imagenet100_tida": 0.4}  # one GPU, the recipe's batch
LAUNCH_SECONDS = {"cifar100_tida": 0.008, "imagenet100_tida": 0.06}  # the shortest step, whatever the batch
BYTES_PER_SECOND = {"one node": 200e9, "several": 40e9}
HOP_SECONDS = 20e-6  # for each of log2(GPUs) hops


class Counting(TorchDispatchMode):
    """Sees every collective, DeepSpeed's included, with the size of the whole tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator.namespace == "c10d":
            tensors = [
                leaf for leaf in tree_leaves(arguments["scatter" in operator.name()]) if isinstance(leaf, torch.Tensor)
            ]
            (name,) = (name for name in _KINDS if name in operator.name())
            self.calls[name] += 1
            self.bytes[name] += sum(tensor.nbytes for tensor in tensors)
        return operator(*arguments, **(keywords or {}))


def count(recipe: str, stage: str, batch: int) -> Counting:
    """Of the second step. What is sent does not depend on the images' size."""
    with real_loop(recipe, {"train.batch_size": batch, "model.image_size": 64, "train.zero_stage": stage}) as loop:
        steps = loop.steps(0, told_to_stop=lambda: False)
        next(steps)
        with Counting() as counted:
            next(steps)
        loop.group.control.exchange(None)
    return counted


def efficiency(recipe: str, counted: Counting, each_row: dict[str, int], gpus: int, grown: bool) -> float:
    """Ring collectives that overlap nothing. With `grown`, every GPU keeps the recipe's whole batch."""
    batch = recipes.load(recipe).train.batch_size * (gpus if grown else 1)
    sent = {name: counted.bytes[name] + each_row[name] * (batch - BATCH) for name in each_row}
    moved = sum(_KINDS[name] * size for name, size in sent.items())
    talking = moved * (gpus - 1) / gpus / BYTES_PER_SECOND["one node" if gpus <= 8 else "several"]
    talking += counted.calls.total() * HOP_SECONDS * (gpus.bit_length() - 1)
    ideal = STEP_SECONDS[recipe] / (1 if grown else gpus)
    return ideal / (max(ideal, LAUNCH_SECONDS[recipe]) + talking)


def main(recipe: str, stage: str) -> None:
    counted, doubled = count(recipe, stage, BATCH), count(recipe, stage, 2 * BATCH)
    each_row = {name: (doubled.bytes[name] - size) // BATCH for name, size in counted.bytes.items()}
    if dist.get_rank() == 0:
        projected = {
            name: {gpus: round(100 * efficiency(recipe, counted, each_row, gpus, grown)) for gpus in GPUS}
            for name, grown in (("projected_same_batch", False), ("projected_grown_batch", True))
        }
        report({"calls": counted.calls, "bytes": counted.bytes, "bytes_for_each_row": each_row, **projected})
    leave(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
