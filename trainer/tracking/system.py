"""Samples of each node's cores, memory, network and GPUs, under the names that MLflow gives them.

A thread of each node's first rank appends them to that node's own file in the run's folder. It calls nothing of
torch's, so a step neither waits for it nor gains an operator.
"""

import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ...records.run import Run
from ..ranks.group import Group

PAUSE = 30  # seconds between samples
_GPU_FIELDS = {
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}


def _gpus() -> dict[str, float]:
    """Ask nvidia-smi, which comes with the driver. Whatever it cannot measure is left out."""
    command = ["nvidia-smi", f"--query-gpu={','.join(_GPU_FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    found = {}
    for gpu, row in enumerate(rows):
        for name, text in zip(_GPU_FIELDS.values(), row.split(","), strict=False):
            with suppress(ValueError):
                found[f"gpu_{gpu}_{name}"] = float(text)
    return found


def _sample(path: Path, gpus: bool, stop: threading.Event) -> None:
    """Append a line every `PAUSE` seconds, and a last one when told to stop."""
    psutil.cpu_percent()  # which measures from this thread's previous call
    first, last = psutil.net_io_counters(), False
    while not last:
        last = stop.wait(PAUSE)
        memory, network = psutil.virtual_memory(), psutil.net_io_counters()
        line = {
            "time": round(time.time(), 3),
            "host": socket.gethostname(),
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": round((memory.total - memory.available) / 1e6, 1),
            "system_memory_usage_percentage": memory.percent,
            "network_receive_megabytes": round((network.bytes_recv - first.bytes_recv) / 1e6, 1),
            "network_transmit_megabytes": round((network.bytes_sent - first.bytes_sent) / 1e6, 1),
            **(_gpus() if gpus else {}),
        }
        with suppress(OSError):  # a full disk is for the next checkpoint to report
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(json.dumps(line) + "\n")


@contextmanager
def monitored(run: Run, group: Group) -> Iterator[None]:
    """Sample every node while the block runs. Nodes are numbered in rank order, so a curve goes on after a requeue."""
    leaders = group.control.exchange(group.on_node[0] == 0)
    if not leaders[group.ranks.index]:
        yield
        return
    path, stop = run.system / f"node{sum(leaders[: group.ranks.index])}.jsonl", threading.Event()
    thread = threading.Thread(target=_sample, args=(path, group.device.type == "cuda", stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
