"""When a GPU runs out of memory: measuring what would fit, since another try would only fail again."""

import copy
import gc
import io
import math
from collections.abc import Callable
from contextlib import closing, redirect_stderr
from typing import TypeVar

import torch

from ..errors import explained, is_out_of_memory, out_of_memory
from ..kernels.collectives import Ranks
from ..kernels.operators import choose
from .assembly import make_method
from .device.memory import GB, allocated, available
from .dry_run import without_preparation
from .inputs import make_loader
from .job import Job
from .optimizers import SLOTS
from .ranks.group import Group

T = TypeVar("T")
FEW, MORE = 4, 8  # rows of the two steps that are measured
MARGIN = 1.2  # for the backward pass, the batches that are loaded ahead, and gaps between tensors
WEIGHT_COPIES = 3  # besides the optimiser's: the gradient twice, and the bfloat16 weights with their gradient


def _step_bytes(job: Job, alone: Group, rows: int) -> int:
    train = job.config.train.model_copy(update={"batch_size": rows})
    job, device = job._replace(config=job.config.model_copy(update={"train": train})), alone.device
    gc.collect()
    before = allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    with redirect_stderr(io.StringIO()):  # its warnings would be of this small batch
        method = make_method(job, alone, choose(device))
    with closing(make_loader(job, device, alone.ranks).batches(method.streams, range(1))) as batches:
        method(next(batches))
    trained = sum(parameter.nbytes for parameter in method.parameters() if parameter.requires_grad)
    return torch.cuda.max_memory_allocated(device) - before + (WEIGHT_COPIES + len(SLOTS[train.optimizer])) * trained


def _advice(job: Job, group: Group) -> str:
    alone, device, batch = copy.copy(group), group.device, job.config.train.batch_size
    alone.ranks = Ranks()
    torch.backends.cudnn.benchmark = False  # its trials take whatever memory is free
    few, more = (_step_bytes(without_preparation(job), alone, rows) for rows in (FEW, MORE))
    each = MARGIN * max(1, more - few) / (MORE - FEW)
    fixed, rows = max(0, few - FEW * each / MARGIN), math.ceil(batch / group.ranks.count)
    room = available(device) + allocated(device)
    fitting, total = int((room - fixed) / each), torch.cuda.mem_get_info(device)[1]
    need = (
        f"train.batch_size={batch} needs about {(fixed + rows * each) / GB:.1f} GB for a rank's {rows} rows, "
        f"and {room / GB:.1f} GB of this one's {total / GB:.1f} GB is free."
    )
    if fitting >= rows:
        return (
            f"{need} That should fit, so look for other programs on it with nvidia-smi, or set "
            "TAXOSCOPE_RESIDENT_GB=0 and TAXOSCOPE_GRAPHS=0. The same command then resumes."
        )
    if not job.config.checkpoint.activations:
        need += " checkpoint.activations=true needs less, and is slower."
    if fitting < 2:
        return f"{need} Lower model.image_size, or use a smaller model.backbone."
    return (
        f"{need} Use {math.ceil(batch / fitting)} GPUs or more, with which the same run resumes, or start a new run "
        f"with train.batch_size={fitting * group.ranks.count} or less."
    )


def within_memory(work: Callable[[], T], job: Job, group: Group) -> T:
    """Do `work`, and if the GPU is too small for it, say what would fit."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    with explained():  # here, since the error's traceback held the failed step's tensors
        raise out_of_memory() if job.config.method.needs_guide else out_of_memory(_advice(job, group))
