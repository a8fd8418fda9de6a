"""What this installation will run on, and why."""

import platform
from importlib import metadata

import torch

from .. import __version__
from ..inference.devices import best_device, cuda_fault, has_bfloat16
from ..kernels import neighbours
from ..kernels.operators import choose
from ..processes import cores

_PACKAGES = ("torch", "torchvision", "deepspeed", "accelerate", "timm", "webdataset", "mlflow")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _faiss() -> str:
    builds = [f"{build} {version}" for build in ("faiss-gpu", "faiss-cpu") if (version := _version(build))]
    if len(builds) == 2:
        return "both builds are installed, and they overwrite each other: uninstall both, then install one"
    return f"{builds[0] if builds else 'not installed'}: neighbours and k-means use {neighbours.engine()}"


def examine() -> dict[str, str]:
    fault = cuda_fault()
    gpus = [f"unusable: {fault}"] if fault else map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    device = best_device()
    operators = choose(device)
    no_gpu = "none found" if torch.version.cuda else "none: this torch was built without CUDA"
    return {
        "taxoscope": __version__,
        "python": platform.python_version(),
        **{package: _version(package) or "not installed" for package in _PACKAGES},
        "cores": str(cores()),
        "gpus": ", ".join(gpus) or no_gpu,
        "precision": "bf16 (the hardware has it)" if has_bfloat16(device) else "fp32 (the hardware has no bfloat16)",
        "kernels": f"{operators.name} ({operators.reason})",
        "faiss": _faiss(),
    }
