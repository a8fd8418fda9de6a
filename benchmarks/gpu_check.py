"""`make gpu-check`: the GPU tests, a short training run and the benchmarks, offline and without MLflow.

It writes OUT/gpu-check.json as it goes, and stops starting work when its time is up.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import taxoscope
from taxoscope.storage import write_json
from taxoscope.trainer.run import Run

from .measuring import ON_GPU, machine
from .suite import SUITE, run

SECONDS = 450


def gpu_tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    done = subprocess.run(
        command, env=os.environ | {"TAXOSCOPE_TEST_GPU": "1"}, capture_output=True, text=True, timeout=180
    )
    print(done.stdout, done.stderr)
    return {"failed" if done.returncode else "passed": (done.stdout or done.stderr).splitlines()[-1]}


def short_run() -> dict[str, Any]:
    """The digits, in the device's own precision, with whichever kernels it chooses."""
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = taxoscope.pack("dataset:digits", Path(scratch) / "data"), Path(scratch) / "run"
        overrides = {"tracking.enabled": False, "train.precision": "auto", "train.zero_stage": 2, "train.steps": 300}
        results = taxoscope.train("digits_tida", data, folder, overrides=overrides)
        figures = {"results": results, "launch": Run(folder).record()["launches"][0]}
    return figures if results["all"] >= 80 else figures | {"failed": "All is under 80"}


def main(out: Path) -> int:
    deadline = time.monotonic() + SECONDS
    out.mkdir(parents=True, exist_ok=True)
    figures: dict[str, Any] = {"machine": machine() | {"gpu": ON_GPU}}
    for name, check in (("tests", gpu_tests), ("training", short_run)):
        try:
            figures[name] = check()
        except Exception as error:  # the other checks are still worth the machine's time
            figures[name] = {"failed": repr(error)}
        write_json(out / "gpu-check.json", figures)
    for name in SUITE:
        figures[name] = run(name, deadline - time.monotonic()) if ON_GPU else {"not_run": "no GPU"}
        write_json(out / "gpu-check.json", figures)
    failed = [name for name, found in figures.items() if "failed" in found]
    print(f"Wrote {out / 'gpu-check.json'}. " + (f"Failed: {', '.join(failed)}." if failed else "Nothing failed."))
    if not ON_GPU:
        print("No GPU was found: the GPU tests and the benchmarks were skipped, and training ran on the CPU.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
