"""Backward pass and update, by DeepSpeed. No other file imports it."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

try:
    # DeepSpeed's autotuner imports MLflow if it can, which takes seconds and starts MLflow's telemetry.
    sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    import deepspeed
    from deepspeed.utils import (
        safe_get_full_optimizer_state,
        safe_set_full_fp32_param,
        safe_set_full_optimizer_state,
    )
finally:
    if sys.modules["mlflow"] is None:
        del sys.modules["mlflow"]

from ..data.loader import Batch
from ..methods.method import Method, Outcome
from .config import TrainSettings

_MOMENTUM = "momentum_buffer"
_BUCKET = 2**24  # values; DeepSpeed's default allocates 2 GB whatever the model's size


class Engine:
    """Weights are float32 and whole on every rank, at every ZeRO stage. Load them before making an engine."""

    def __init__(self, method: Method, train: TrainSettings, momenta: Mapping[str, Tensor]) -> None:
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # DeepSpeed's call, not ours
        # Its own operators are unused. Reading this table probes them for seconds, and a CPU start then compiles one.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        self._method, self._sharded = method, train.zero_stage > 0
        self._trained = {name: p for name, p in method.named_parameters() if p.requires_grad}
        kinds: dict[tuple[float, float], list[Tensor]] = {}
        for name, p in self._trained.items():
            decay = train.weight_decay if p.dim() > 1 or train.decay_vectors else 0.0
            kinds.setdefault((decay, method.rate_share(name)), []).append(p)
        self._shares = [share for _, share in kinds]
        groups = [{"params": parameters, "weight_decay": decay} for (decay, _), parameters in kinds.items()]
        self._sgd = torch.optim.SGD(groups, lr=train.lr, momentum=train.momentum, fused=True)
        bucket = min(_BUCKET, 2 * sum(p.numel() for p in self._trained.values()))
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only DeepSpeed's own throughput report reads it
            "zero_optimization": {"stage": train.zero_stage, "reduce_bucket_size": bucket},
            "zero_allow_untested_optimizer": True,  # ZeRO refuses SGD otherwise
            "gradient_clipping": 0.0,  # the default is 1.0
            "steps_per_print": 2**62,
            "timers": {"throughput": {"enabled": False}},  # it waits for the device at every step
        }
        self._engine, *_ = deepspeed.initialize(model=method, optimizer=self._sgd, config=config)
        self._load_momenta(momenta)

    def _load_momenta(self, momenta: Mapping[str, Tensor]) -> None:
        """Momentum starts as zeros, which gives SGD's own first step and lets a resume take the same path."""
        for group in self._sgd.param_groups:
            for held in group["params"]:  # under ZeRO, this rank's flat partition
                self._sgd.state[held][_MOMENTUM] = torch.zeros_like(held)
        if self._sharded:
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        for name, momentum in momenta.items():
            parameter = self._trained[name]
            if self._sharded:
                safe_set_full_optimizer_state(parameter, momentum.to(parameter.device), _MOMENTUM)
            else:
                self._sgd.state[parameter][_MOMENTUM].copy_(momentum)

    def momenta(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by parameter name. Under ZeRO each is a collective, so every rank must take them all."""
        for name, parameter in self._trained.items():
            if self._sharded:
                yield name, safe_get_full_optimizer_state(parameter, _MOMENTUM)
            else:
                yield name, self._sgd.state[parameter][_MOMENTUM]

    @property
    def skipped_steps(self) -> int:
        """Updates that ZeRO left out because a gradient was not finite."""
        return int(self._engine.skipped_steps)

    def step(self, batch: Batch, rate: float) -> Outcome:
        for group, share in zip(self._sgd.param_groups, self._shares, strict=True):
            group["lr"] = rate * share
        outcome = Outcome(*self._engine(batch))
        self._engine.backward(outcome.terms.sum())
        self._engine.step()
        with torch.no_grad():
            for parameter in self._method.unit_rows():
                parameter.copy_(F.normalize(parameter, dim=1))
                safe_set_full_fp32_param(parameter, parameter.data)  # ZeRO's own copy would undo it
        return outcome._replace(terms=outcome.terms.detach())
