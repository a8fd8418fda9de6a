"""One launch of a run, on one rank: open it or resume it, train, and store the results."""

import hashlib
import os
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import __version__
from ..console import say
from ..data.split import Pools
from ..errors import Diverged, Stopped
from ..kernels.operators import Operators, choose
from ..methods.backbones import build_backbone
from ..methods.build import build_method
from ..methods.method import Context, Method
from . import checkpoints
from .engine import Engine
from .finishing import describe, finish
from .graphs import record_passes
from .group import Group
from .hardware import use_bfloat16
from .health import Health
from .inputs import fill_together, make_loader
from .job import Job
from .loop import Loop
from .reporting import census_ids
from .saver import Saver
from .surveying import surveyed
from .tracking import mirrored
from .trunk_cache import TrunkCache


def code_version() -> str:
    """The release, and the commit when running from a checkout."""
    root = Path(__file__).resolve().parents[1]
    if not (root / ".git").exists():
        return __version__
    try:
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
        return f"{__version__}+{subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()}"
    except (OSError, subprocess.CalledProcessError):
        return __version__


def _surveyed_pools(job: Job) -> Pools:
    """`discover` trains on the images that its survey saw, which in a large set are not all."""
    if not job.findings:
        return job.split.pools
    pools, seen = job.split.pools, job.findings.ids
    return replace(
        pools, labelled=np.intersect1d(pools.labelled, seen), unlabelled=np.intersect1d(pools.unlabelled, seen)
    )


def make_method(job: Job, group: Group, operators: Operators) -> Method:
    config = job.config
    torch.manual_seed(config.seed)
    backbone = build_backbone(config.model, needs_weights=config.method.name == "gcd")
    backbone.mixed_precision = use_bfloat16(config.train.precision, group.device)
    torch.backends.cudnn.allow_tf32 = config.train.precision != "fp32"
    train = config.train
    pools, guide = _surveyed_pools(job), job.findings and job.findings.guide()
    context = Context(
        config.class_count, pools, config.seed, train.steps, train.batch_size, group.ranks, operators, guide
    )
    return build_method(backbone, config.method, context).to(group.device)


def make_loop(
    job: Job, group: Group, method: Method, start: int | None, told_to_stop: Callable[[], bool] = lambda: False
) -> Loop:
    """Everything a step needs, in the state after step `start`. With None, the method is not prepared."""
    config = job.config
    loader, pools = make_loader(job, group.device, group.ranks), job.split.pools
    needs = [(pools.labelled, config.cache_views), (pools.unlabelled, config.cache_views), (job.split.scored, 1)]
    if job.findings:
        loader.pools, needs = _surveyed_pools(job), [(census_ids(job), 1)]
    if config.cache_views:
        cache = TrunkCache(loader, method.final.backbone, config.cache_views)
        loader.cached = fill_together(cache, needs, group, told_to_stop)
    momenta: dict[str, torch.Tensor] = {}
    if start:
        _, weights, momenta = checkpoints.load(job.run.checkpoints, start)
        method.load_state_dict(weights)
    elif start == 0:
        method.prepare(partial(loader.scan, purpose="preparation"))
    engine = Engine(method, config.train, momenta)
    record_passes(method, group.device)
    saver = Saver(job.run, method, engine, group, config.checkpoint.keep)
    settled = round(max(config.train.warmup, 0.25) * config.train.steps)
    # A survey's categories are settled, and one whose photos are all labelled wins no others.
    watched_from = config.train.steps + 1 if job.findings else min(settled, 5000)
    health = Health(method.term_names, config.class_count, group.ranks, watched_from)
    return Loop(job, group, method, engine, loader, saver, health)


def _record_launch(loop: Loop, operators: Operators, start: int) -> None:
    job, device = loop.job, loop.group.device
    record: dict[str, Any] = job.run.record() if job.run.started else {"id": uuid.uuid4().hex, "launches": []}
    launch = {
        "time": time.time(),
        "from_step": start,
        "ranks": loop.group.ranks.count,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": "bf16" if loop.method.final.backbone.mixed_precision else "fp32",
        "zero_stage": job.config.train.zero_stage,
        "kernels": operators.name,
        "code_version": code_version(),
        "job_id": os.environ.get("SLURM_JOB_ID"),
    }
    edges = job.split.tree and job.split.tree.edges
    record["launches"].append(launch)
    record |= {
        "data": job.shards.location.removeprefix(f"{job.run.folder.resolve()}/"),  # so that the folder may move
        "estimate": job.estimate,
        "data_hash": hashlib.sha256(f"{job.shards.manifest.index.sha256}{edges}".encode()).hexdigest()[:16],
        "tree": edges,
        "split": job.split.record(),
        "model": describe(loop).model_dump(),
    }
    job.run.describe(job.config, record)
    checkpoints.clear_after(job.run.checkpoints, start)
    job.run.rewind(start)
    noted = job.split.drawn or job.findings
    say(job.summary() + ("" if noted else " The data is partly labelled, so its labels are used as they are."))
    say(
        f"{f'Resuming after step {start:,}' if start else 'Starting'} on {launch['ranks']} x {launch['device']}: "
        f"{launch['precision']}, ZeRO {launch['zero_stage']}, {operators.name} kernels."
    )


def _launch(job: Job, group: Group, told_to_stop: Callable[[], bool]) -> None:
    with ExitStack() as stack:

        def open_run() -> int:
            stack.enter_context(job.run.lock())
            job.check_resume()  # again, now that no other job can be starting it
            return checkpoints.newest_sound(job.run.checkpoints)

        start = group.control.on_first(open_run)
        job, operators = surveyed(job, group, told_to_stop), choose(group.device)
        loop = make_loop(job, group, make_method(job, group, operators), start, told_to_stop)
        group.control.on_first(lambda: _record_launch(loop, operators, start))
        with mirrored(job.run, job.config.tracking, enabled=group.first):
            loop.run(start, told_to_stop)
            finish(loop)


def train(job: Job, group: Group, told_to_stop: Callable[[], bool]) -> None:
    """Launchers kill the rest when one rank ends, so none leaves while the first is still tidying up."""
    try:
        _launch(job, group, told_to_stop)
    except (Stopped, Diverged):
        group.control.exchange(None)
        raise
    group.control.exchange(None)
