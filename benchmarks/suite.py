"""Which benchmarks run on which device, and at what sizes."""

import subprocess
import sys
from typing import Any

from .measuring import ON_GPU, apart

_CPU = {
    "cifar_step": "step cifar100_tida 32",
    "cifar_step_memory": "step cifar100_tida 32 memory",
    "imagenet_step": "step imagenet100_tida 8",
    "imagenet_host": "host imagenet100_tida",
    "cifar_host": "host cifar100_tida",
    "decoding": "decoding",
    "augmentation": "augmentation",
    "heads": "heads 100 256 compiled",
    "large_heads_memory": "heads 10000 1024 memory",
    "saving": "saving",
    "second_order_step": "meta step",
    "arrays": "arrays",
    "division": "division",
    "kmeans": "kmeans",
    "cache": "cache",
}
# The most telling first, since `make gpu-check` stops when its time is up.
GPU_SUITE = {
    "imagenet_step": "step imagenet100_tida 64",
    "cifar_step": "step cifar100_tida 256",
    "decoding": "decoding",
    "large_heads_bandwidth": "heads 10000 4096 bandwidth",
    "heads": "heads 100 256 compiled",
    "large_heads_memory": "heads 10000 4096 memory",
    "large_heads": "heads 10000 4096",
    "second_order_step": "meta step vit_base_patch16_224 224 256",  # no weights, so that it runs offline
    "saving": "saving",
}
SUITE = GPU_SUITE if ON_GPU else _CPU


def run(name: str) -> dict[str, Any]:
    print(f"Benchmark {name}", file=sys.stderr, flush=True)
    try:
        figures = apart(*SUITE[name].split())
    except subprocess.CalledProcessError as error:
        figures = {"failed": f"exit status {error.returncode}"}
    return {"command": f"python -m benchmarks.{SUITE[name]}", **figures}
