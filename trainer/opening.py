"""The start of a launch: holding the run's folder, and recording what is about to be done."""

import hashlib
import os
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..console import say
from ..errors import Diverged, Stopped
from .checkpoints import format as checkpoints
from .finishing import Model, describe
from .job import Job
from .ranks.group import Group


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


def record_launch(model: Model, kernels: str, start: int) -> None:
    job, device = model.job, model.group.device
    record: dict[str, Any] = job.run.record() if job.run.started else {"id": uuid.uuid4().hex, "launches": []}
    launch = {
        "time": time.time(),
        "from_step": start,
        "ranks": model.group.ranks.count,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": "bf16" if model.classifier.backbone.mixed_precision else "fp32",
        "zero_stage": job.config.train.zero_stage,
        "kernels": kernels,
        "code_version": code_version(),
        "job_id": os.environ.get("SLURM_JOB_ID"),
    }
    edges, index = job.split.tree and job.split.tree.edges, job.shards.index_folder
    record["launches"].append(launch)
    record |= {
        "data": job.shards.location.removeprefix(f"{job.run.folder.resolve()}/"),  # so that the folder may move
        "index": index and os.path.relpath(index, job.run.folder.resolve()),
        "label_key": job.shards.label_key,
        "estimate": job.estimate,
        "data_hash": hashlib.sha256(f"{job.shards.manifest.index.sha256}{edges}".encode()).hexdigest()[:16],
        "tree": edges,
        "split": job.split.record(),
        "model": describe(model).model_dump(),
    }
    job.run.describe(job.config, record)
    checkpoints.clear_after(job.run.checkpoints, start)
    job.run.rewind(start)
    if not job.guide:
        say(job.summary() + " The data is partly labelled, so its labels are used as they are." * (not job.split.drawn))
    if job.config.train.steps:
        say(
            f"{f'Resuming after step {start:,}' if start else 'Starting'} on {launch['ranks']} x {launch['device']}: "
            f"{launch['precision']}, ZeRO {launch['zero_stage']}, {kernels} kernels."
        )


@contextmanager
def opened(job: Job, group: Group) -> Iterator[int]:
    """Hold the run's folder, and yield the step to go on from.

    Launchers kill the rest when one rank ends, so none leaves while the first is still tidying up.
    """
    try:
        with ExitStack() as stack:

            def open_run() -> int:
                stack.enter_context(job.run.lock())
                job.check_resume()  # again, now that no other job can be starting it
                return checkpoints.newest_sound(job.run.checkpoints)

            yield group.control.on_first(open_run)
    except (Stopped, Diverged):
        group.control.exchange(None)
        raise
    group.control.exchange(None)
