"""Settings that follow from the machine."""

import os
import resource

import torch

from ...console import warn
from ...errors import TaxoscopeError
from ...inference.devices import cuda_fault, has_bfloat16, job_expects_gpus
from ...kernels.cuda_support import code_fault
from ...processes import cores
from ...records.config import Precision


def use_bfloat16(precision: Precision, device: torch.device) -> bool:
    if precision == "bf16" and device.type == "cuda" and not has_bfloat16(device):
        warn("this GPU has no bfloat16, so train.precision=bf16 gives way to fp32.")
        return False
    return has_bfloat16(device) if precision == "auto" else precision == "bf16"


def core_share() -> int:
    """This rank's cores: those that its launcher bound it to, or its share of the node's."""
    return max(1, min(cores(), int(os.environ.get("SLURM_CPUS_ON_NODE") or cores()) // ranks_here()))


def usable_gpus() -> int:
    if fault := cuda_fault():
        problem = f"torch cannot use the GPUs: {fault}"
        if job_expects_gpus():  # it must not spend its days on the CPU
            raise TaxoscopeError(f"{problem} To train on CPUs instead, ask for no GPU (--gpus-per-node=0).")
        warn(f"{problem} Training on the CPU.")
        return 0
    gpus = torch.cuda.device_count()
    for gpu in range(1, min(gpus, ranks_here())):
        if fault := code_fault(gpu):
            raise TaxoscopeError(f"GPU {gpu} cannot be used: {fault} Or leave it out of CUDA_VISIBLE_DEVICES.")
    return gpus


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def decode_workers() -> int:
    return max(1, int(os.environ.get("TAXOSCOPE_WORKERS") or min(16, core_share())))


def tune(device: torch.device) -> None:
    # torchrun sets OMP_NUM_THREADS to 1 for want of knowing better.
    if "OMP_NUM_THREADS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        torch.set_num_threads(core_share())
    if device.type == "cuda":
        if os.environ.get("TAXOSCOPE_DETERMINISTIC") == "1":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        else:
            torch.backends.cudnn.benchmark = True


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
