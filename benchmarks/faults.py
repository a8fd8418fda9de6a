"""Endurance on two ranks under ZeRO 2: kills that must change no bit, and launches that must all exit 0.

python -m benchmarks.faults kills 30
python -m benchmarks.faults launches 50
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import taxoscope
from taxoscope.records.run import Run
from taxoscope.storage import checksum


def _start(data: Path, run: Path, steps: int) -> subprocess.Popen[bytes]:
    settings = "train.zero_stage=2 train.batch_size=16 checkpoint.every=3 log.every=1 log.evaluate_every=0"
    settings += f" train.steps={steps} method.level_mlp=true method.sweep_every=25 method.sweep_views=2"
    words = ["train", "digits_tida", "--data", data, "--run", run, "--nproc", "2", "tracking.enabled=false"]
    command = [sys.executable, "-m", "taxoscope", *map(str, words), *settings.split()]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)


def _ending(run: Path, steps: int) -> list[Any]:
    files = [run / "model.safetensors", *sorted(run.glob(f"checkpoints/step-{steps}/*"))]
    return [*map(checksum, files), [(line["step"], line.get("loss")) for line in Run(run).lines()[0]]]


def kills(data: Path, count: int) -> dict[str, Any]:
    steps, run, chance, torn = 20 * count, data.with_name("killed"), random.Random(0), 0
    _start(data, data.with_name("unbroken"), steps).wait()
    for kill in range(count):
        reached = max((line["step"] for line in Run(run).lines()[0]), default=0)
        launches = len(Run(run).record()["launches"]) if Run(run).started else 0
        process = _start(data, run, steps)
        while not Run(run).started or len(Run(run).record()["launches"]) == launches:
            assert process.poll() is None, "a launch ended before its kill"
            time.sleep(0.02)
        due = reached + chance.randint(1, 10)
        while max((line["step"] for line in Run(run).lines()[0]), default=0) < due:
            assert process.poll() is None, "a launch ended before its kill"
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.02))
        while kill % 2 and not list(run.glob("checkpoints/.step-*")):  # every other kill waits for a save
            assert process.poll() is None, "a launch ended before its kill"
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        torn += any(run.glob("checkpoints/.step-*"))
    status = _start(data, run, steps).wait()
    return {
        "kills": count,
        "left_a_torn_save": torn,
        "resumed_from": [launch["from_step"] for launch in Run(run).record()["launches"]],
        "same_bits": status == 0 and _ending(run, steps) == _ending(data.with_name("unbroken"), steps),
    }


def launches(data: Path, count: int) -> dict[str, Any]:
    return {"exit_statuses": Counter(_start(data, data.with_name(f"run{n}"), 3).wait() for n in range(count))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trial = {"kills": kills, "launches": launches}[sys.argv[1]]
        print(json.dumps(trial(taxoscope.pack("dataset:digits", Path(scratch) / "data"), int(sys.argv[2]))))
