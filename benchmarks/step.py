"""A whole TIDA step against the bare backbone's seven passes, with its optimiser and average.

python -m benchmarks.step RECIPE BATCH [memory | memory-whole | memory-bare]
"""

import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from taxoscope.kernels import runtime
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.records.config import Config
from taxoscope.trainer import recipes
from taxoscope.trainer.device.graphs import Recording, Replayer
from taxoscope.trainer.device.hardware import has_bfloat16

from .measuring import DEVICE, ON_GPU, apart, peak_gb, race, ratio, report


def bare_stepper(config: Config) -> Callable[[], None]:
    """At its best: channels-last weights and inputs, the faster precision, a fused update, resident data."""
    network = build_backbone(config.model).network.to(DEVICE, memory_format=torch.channels_last)
    live = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
    averaged = copy.deepcopy(live)
    sgd = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9, weight_decay=1e-4, fused=True)
    images = torch.randn(config.train.batch_size, 3, *[config.model.image_size] * 2, device=DEVICE)
    images = images.contiguous(memory_format=torch.channels_last)
    bfloat16 = has_bfloat16(DEVICE)

    def passes(count: int) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bfloat16):
            return torch.cat([network(images) for _ in range(count)]).float()

    def step() -> None:
        with torch.no_grad():
            passes(3)
        sgd.zero_grad()
        passes(4).square().mean().backward()
        sgd.step()
        torch._foreach_lerp_(averaged, live, 0.001)

    return step


def _watching(kind: type, name: str) -> Any:
    return patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def paths_taken(step: Callable[[], object]) -> dict[str, Any]:
    """Watch two more steps, because graphs and kernels give way to plain torch with no more than a warning."""
    library, launched = runtime.library, set[str]()

    def launch(device: torch.device, name: str, *rest: Any) -> None:
        library(device).launch(name, *rest)
        launched.add(name)

    with (
        _watching(Replayer, "__call__") as asked,
        _watching(Recording, "forward") as replayed,
        patch.object(runtime, "library", lambda device: SimpleNamespace(launch=partial(launch, device))),
    ):
        step(), step()
    graphs = 0 < replayed.call_count == asked.call_count
    return {"cuda_graphs": graphs, "fused_kernels": bool(launched), "kernels_launched": sorted(launched)}


def measure(recipe: str, batch: int, memory_only: bool) -> dict[str, Any]:
    from . import eager
    from .setups import real_loop

    if recipe == "imagenet100_tida":
        os.environ.setdefault("TAXOSCOPE_RESIDENT_GB", "0")  # as in a run's first passes, or on a GPU with no room
    calls = 1 if not ON_GPU else 20
    with real_loop(recipe, {"train.batch_size": batch, "log.every": calls}) as loop:
        steps = loop.steps(0, told_to_stop=lambda: False)
        if memory_only:
            next(steps), next(steps)
            return {"peak_gb": peak_gb()}
        works = {"whole": lambda: next(steps), "bare": bare_stepper(loop.job.config)}
        if recipe == "cifar100_tida":
            works["eager"] = eager.stepper(loop.job, DEVICE, workers=4 if ON_GPU else 0)
        times = race(works, rounds=3 if ON_GPU else 7, calls=calls, lead=8 * ON_GPU)
        lines = loop.job.run.lines()[0][1:]
        return {
            "seconds": times,
            "whole_over_bare": ratio(times, "whole", "bare"),
            "eager_over_whole": ratio(times, "eager", "whole") if "eager" in times else None,
            "data_wait_share": sum(line["data_wait_seconds"] for line in lines) / len(lines) / fmean(times["whole"]),
            "precision": "bf16" if loop.method.final.backbone.mixed_precision else "fp32",
            **paths_taken(works["whole"]),
        }


def main(recipe: str, batch: str, mode: str = "time") -> Any:
    if mode == "memory":
        peaks = {f"{part}_gb": apart("step", recipe, batch, f"memory-{part}")["peak_gb"] for part in ("whole", "bare")}
        return peaks | {"extra_gb": peaks["whole_gb"] - peaks["bare_gb"]}
    if mode == "memory-bare":
        step = bare_stepper(recipes.load(recipe, {"train.batch_size": batch}))
        step(), step()
        return {"peak_gb": peak_gb()}
    return measure(recipe, int(batch), mode == "memory-whole")


if __name__ == "__main__":
    report(main(*sys.argv[1:]))
