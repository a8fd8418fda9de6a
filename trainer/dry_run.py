"""`train --dry-run`: a little of each phase is timed, and the whole run's time and memory are estimated from that."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.ids import Ids
from ..data.loading.augment.views import View
from ..data.loading.loader import Loader
from ..data.loading.pixels import upload
from ..data.randomness import SampleRng
from ..kernels.kmeans import Rows
from ..kernels.operators import choose
from ..methods.method import Method, Preparation
from .assembly import cache_needs, make_loop, make_method
from .device.hardware import peak_memory_gb
from .device.memory import GB
from .inputs import make_loader
from .job import Job
from .loop import Loop
from .ranks.folders import ranks_sharing
from .ranks.group import Group
from .trunk_cache import TrunkCache

WARM, TIMED = 2, 4  # steps
SCANNED = 3  # chunks of each rank, the first of which is not timed
PROBE = 2048  # rows and centres whose cosines are timed


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    began = _now(device)
    work()
    return _now(device) - began


def _step_seconds(loop: Loop) -> float:
    def step() -> None:
        loop.engine.step(batch := next(batches), loop.job.config.train.min_lr)
        loop.method.after_step(batch.step)

    with closing(loop.loader.batches(loop.method.streams, range(WARM + TIMED))) as batches:
        return statistics.median([_seconds(step, loop.group.device) for _ in range(WARM + TIMED)][WARM:])


@torch.no_grad()
def image_seconds(network: Callable[[Tensor], object], loader: Loader, view: View = "centre") -> float:
    """Time one view of one image on one rank, its reading and decoding included."""
    ids = np.resize(loader.pools.unlabelled, SCANNED * loader.chunk_size)
    inputs = replace(loader, rank=0, ranks=1).scan(ids, (view,), "timing")
    seconds = [_seconds(lambda: network(next(inputs)[1][0]), loader.device) for _ in range(SCANNED)]
    list(islice(inputs, 1))
    return statistics.mean(seconds[1:]) / loader.chunk_size


def cosine_seconds(width: int, device: torch.device) -> float:
    """Time one cosine of a row with a centre on one rank, as k-means and the search for neighbours compute them."""
    rows = F.normalize(torch.randn(PROBE, width, device=device))
    return min(_seconds(partial(Rows.of(rows).nearest, rows), device) for _ in range(3)) / PROBE**2


@dataclass
class _StandIn:
    """A cache that gives a few real entries for whichever images are asked for."""

    entries: np.ndarray
    device: torch.device
    name: str = ""

    def fetch(self, ids: Ids, views: tuple[View, ...], rngs: list[SampleRng]) -> Any:
        return self.entries[np.stack([(ids + view) % len(self.entries) for view in range(len(views))])]

    def draw(self, fetched: Any) -> Tensor:
        return upload(fetched, self.device)

    def blank(self) -> Tensor:
        return self.draw(self.entries[:1])


def _caching(job: Job, group: Group, method: Method, loader: Loader) -> tuple[float, float]:
    """Return the seconds and the gigabytes of what the cache lacks, and give `loader` a stand-in for the cache."""
    trunk = method.final.backbone.trunk
    cache = TrunkCache(loader, method.final.backbone, job.config.method.cached_views())
    sharers = len(ranks_sharing(cache.folder, group))
    missing = cache.require_room(cache_needs(job, method.pools))
    seconds = missing * image_seconds(trunk, loader, "weak") / sharers
    with torch.no_grad():
        ((_, views),) = replace(loader, rank=0, ranks=1).scan(loader.pools.unlabelled[:16], ("centre",), "timing")
        loader.cached = _StandIn(trunk(views[0]).half().cpu().numpy(), loader.device)
    return seconds, missing * cache.entry_bytes / GB


def without_preparation(job: Job) -> Job:
    """Return a job that needs no clustering before its first step."""
    classes = 2 * len(job.split.pools.known) if job.config.classes == "auto" else job.config.classes
    return job._replace(config=job.config.model_copy(update={"classes": classes}))


def estimate_run(job: Job, group: Group, counting_seconds: float) -> dict[str, Any]:
    """`phases` has the seconds of each phase that the run will have, on the rank that is slowest at it."""
    job, device, ranks = without_preparation(job), group.device, group.ranks.count
    config, steps = job.config, job.config.train.steps
    method, loader = make_method(job, group, choose(device)), make_loader(job, device, group.ranks)
    loader.pools = method.pools
    caching, cache_gb = _caching(job, group, method, loader) if config.method.cached_views() else (0, 0)
    scoring, sweeping = (image_seconds(method.final, loader, view) / ranks for view in ("centre", "weak"))

    if (cost := method.preparation()) is None:
        cost, preparing = (
            Preparation(),
            _seconds(lambda: method.prepare(partial(loader.scan, purpose="timing")), device),
        )
    else:
        preparing = cost.images * scoring + cost.cosines * cosine_seconds(method.final.backbone.width, device) / ranks
    memory_gb = peak_memory_gb(device) + cost.memory / GB
    loop = make_loop(job, group, method, None, loader)
    step = _step_seconds(loop)

    def times(every: int) -> int:
        return every and (steps - 1) // every

    own = {
        "counting": counting_seconds,
        "caching": caching,
        "preparation": preparing,
        "steps": steps * step,
        "sweeps": times(method.sweep_every) * method.sweep_views * len(job.split.pools.unlabelled) * sweeping,
        "scoring": (1 + times(config.log.evaluate_every)) * len(job.split.scored) * scoring,
    }
    everyones = group.control.exchange(own)
    phases = {name: longest for name in own if (longest := max(rank[name] for rank in everyones))}
    trained = len(loop.engine.slots) * sum(p.nbytes for p in method.parameters() if p.requires_grad)
    return {
        "ranks": ranks,
        "device": device.type,
        "steps": steps,
        "step_seconds": phases["steps"] / steps,
        "phases": phases,
        "hours": sum(phases.values()) / 3600,
        "memory_gb": max(group.control.exchange(max(memory_gb, peak_memory_gb(device)))),
        "checkpoint_gb": (trained + sum(tensor.nbytes for tensor in method.state_dict().values())) / GB,
        "cache_gb": cache_gb,
    }
