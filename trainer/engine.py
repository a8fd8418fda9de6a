"""Reducing the gradient and updating the weights, by DeepSpeed. No other file imports it.

Two things here rest on more than its public interface, and tests/trainer/test_engine.py has a test for each:
`_skip_its_operators`, and the layout that `Partition` describes.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.loading.loader import Batch
from ..inference.devices import best_device
from ..kernels.collectives import Ranks
from ..methods.backbones.building import Backbone
from ..methods.method import Method, Outcome
from ..records.config import TrainSettings
from .optimizers import SLOTS, make_optimizer
from .weights import FlatGroup, FlatWeights

os.environ.setdefault("DS_ACCELERATOR", best_device(quiet=True).type)

try:
    # DeepSpeed's autotuner imports MLflow if it can, which takes seconds and starts MLflow's telemetry.
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    import deepspeed
    from deepspeed.utils import safe_set_full_fp32_param
finally:
    if sys.modules["mlflow"] is None:
        del sys.modules["mlflow"]

_BUCKET = 2**24  # values; DeepSpeed's default allocates 2 GB whatever the model's size


def _skip_its_operators() -> None:
    """They are unused. Reading this private table probes them for seconds, and a CPU start then compiles one."""
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


class Partition(NamedTuple):
    """What one rank's optimiser holds of a group. ZeRO pads a group at its end, and deals equal parts in rank order."""

    group: FlatGroup
    held: Tensor
    sharers: Ranks  # without ZeRO, this rank alone

    @property
    def start(self) -> int:
        return self.sharers.index * len(self.held)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that is laid out as the group's weights are."""
        part = whole[self.start : self.start + len(self.held)]
        return F.pad(part, (0, len(self.held) - len(part)))

    def join(self, part: Tensor) -> Tensor:
        """The inverse of `cut`, by a collective."""
        return self.sharers.gather(part, self.sharers.count * len(part))[: len(self.group.weights)]

    def within(self, span: slice) -> slice:
        """Where a slice of the group lies in `held`. It is empty if other ranks hold all of it."""
        return slice(*(min(max(end - self.start, 0), len(self.held)) for end in (span.start, span.stop)))


class Engine:
    """Weights are float32 and whole on every rank, at every ZeRO stage. Load them before making an engine.

    DeepSpeed sees only `FlatWeights`. It spends several operators on each parameter, and refuses channels-last ones.
    """

    def __init__(self, method: Method, train: TrainSettings, saved: Mapping[str, Tensor], steps_done: int) -> None:
        """`saved` is what `state` gave after `steps_done` steps, on any number of ranks and at any stage."""
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # DeepSpeed's call, not ours
        _skip_its_operators()
        self._method, self._train, self._sharded = method, train, train.zero_stage > 0
        self.slots = SLOTS[train.optimizer]
        # A block that runs again in the backward pass would count its batch twice in these.
        checkpointed = (part for part in method.modules() if isinstance(part, Backbone) and part.checkpointed)
        self._statistics = [buffer for part in checkpointed if part.training for buffer in part.network.buffers()]

        def kind(name: str, parameter: Tensor) -> tuple[float, float]:
            return train.weight_decay if parameter.dim() > 1 or train.decay_vectors else 0.0, method.rate_share(name)

        self._weights = FlatWeights(method, kind)
        self._groups = list(self._weights.groups.values())
        groups = [
            {"params": [group.weights], "weight_decay": decay, "rate_share": share}
            for (decay, share), group in self._weights.groups.items()
        ]
        sharers = method.context.ranks if self._sharded else Ranks()
        self._optimizer = make_optimizer(train, groups, sharers)
        bucket = min(_BUCKET, 2 * sum(group.weights.numel() for group in self._groups))
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own throughput report reads it
            "zero_optimization": {"stage": train.zero_stage, "reduce_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,  # ZeRO refuses SGD and LARS otherwise
            "gradient_clipping": (self._sharded and train.clip_norm) or 0.0,  # the default is 1.0
            "steps_per_print": 2**62,
            "timers": {"throughput": {"enabled": False}},  # it waits for the device at every step
        }
        self._engine, *_ = deepspeed.initialize(model=self._weights, optimizer=self._optimizer, config=config)
        self._partitions = []
        for group, options in zip(self._groups, self._optimizer.param_groups, strict=True):
            group.adopt()  # ZeRO has moved them
            self._partitions.append(partition := Partition(group, options["params"][0], sharers))
            options["matrices"] = [partition.within(span) for span in group.matrices()]
            self._optimizer.state[partition.held] = self._state_of(partition, saved, steps_done)

    def _state_of(self, partition: Partition, saved: Mapping[str, Tensor], steps_done: int) -> dict[str, Tensor]:
        """A new run's is zeros, which gives each optimiser's own first step and lets a resume take the same path."""
        state = {"step": partition.held.new_full((), steps_done)}  # AdamW corrects its averages by it
        for prefix, slot in self.slots.items():
            whole = torch.zeros_like(partition.group.weights)
            state[slot] = partition.cut(partition.group.fill(whole, saved, prefix) if saved else whole)
        return state

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The optimiser's, as whole tensors named by a prefix of `slots` and a parameter.

        Under ZeRO they come by collectives, so every rank must take them all.
        """
        for partition in self._partitions:
            for prefix, slot in self.slots.items():
                whole = partition.join(self._optimizer.state[partition.held][slot])
                yield from ((prefix + name, part) for name, part in partition.group.parts(whole))

    @property
    def skipped_steps(self) -> int:
        """Updates that ZeRO left out because a gradient was not finite."""
        return int(self._engine.skipped_steps)

    def step(self, batch: Batch, rate: float) -> Outcome:
        for options in self._optimizer.param_groups:
            options["lr"] = rate * options["rate_share"]
        outcome: Outcome = torch.func.functional_call(self._method, self._weights.cast(), (batch,), tie_weights=False)
        statistics = [buffer.clone() for buffer in self._statistics]
        self._engine.backward(self._engine(outcome.terms.sum()))
        if statistics:
            torch._foreach_copy_(self._statistics, statistics)
        if self._train.clip_norm and not self._sharded:  # without ZeRO, DeepSpeed's clipping waits for the device
            self._weights.clip_gradient(self._train.clip_norm)
        self._engine.step()
        if rows := self._method.unit_rows():
            for parameter in rows:
                F.normalize(parameter.data, dim=1, out=parameter.data)
            for group in self._groups if self._sharded else ():
                safe_set_full_fp32_param(group.weights, group.weights.data)  # ZeRO's own copy would undo it
        return outcome._replace(terms=outcome.terms.detach())
