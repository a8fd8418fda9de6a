"""`make gpu-check`: the GPU tests, a short training run and the benchmarks, offline and without MLflow.

python -m benchmarks.gpu_check OUT [CHECK ...] [--total SECONDS] [--limit SECONDS]

Each check has a process and a time limit of its own. OUT/gpu-check.json and OUT/gpu-check.log are written as it goes.
Our dependencies may have to come from the bundle, so they are imported only once it is installed.
"""

import argparse
import ctypes
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import taxoscope
from taxoscope.storage import write_json

from .gpu_bundle import FOLDER, ROOT, Refused, install, needs

TOTAL = 510
_GRACE = 5  # seconds for an interrupted check to say where it was, and for pytest to show its failures
_PR_SET_CHILD_SUBREAPER = 36
_GROUPS = {
    "kernel_tests": ("tests/kernels", 90),
    "graph_tests": ("tests/trainer/device/test_graphs.py", 120),
    "trainer_tests": ("tests/trainer/device/test_on_gpu.py", 300),
}
_FIRST = ("kernel_tests", "graph_tests", "training", "imagenet_step", "cifar_step", "decoding", "trainer_tests")
_FAST_PATHS = {"cuda_graphs": "CUDA graphs", "fused_kernels": "fused kernels"}  # among a step's figures
_NO_TESTS = 5  # pytest's exit status


class Check(NamedTuple):
    words: list[str]  # Python's arguments
    limit: float
    good: tuple[int, ...] = (0,)  # exit statuses


def plan(benchmarks: Mapping[str, str]) -> dict[str, Check]:
    """The most telling first, since time may run out."""
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--color=no", "--timeout=150", "-p", "no:cacheprovider"]
    pytest += ["--continue-on-collection-errors", "-p", "benchmarks.gpu_collection"]
    ignored = [f"--ignore={path}" for path, _ in _GROUPS.values()]
    checks = {name: Check([*pytest, path], limit) for name, (path, limit) in _GROUPS.items()}
    checks["other_tests"] = Check([*pytest, *ignored], 150, good=(0, _NO_TESTS))
    for name, arguments in (("training", "stage=2, most_ranks=1"), ("two_gpus", "stage=0, most_ranks=2")):
        checks[name] = Check(["-c", f"from benchmarks.gpu_check import short_run; short_run({arguments})"], 150)
    checks |= {name: Check(f"-m benchmarks.{words}".split(), 150) for name, words in benchmarks.items()}
    return {name: checks[name] for name in _FIRST} | checks


def short_run(stage: int, most_ranks: int) -> None:
    """The digits, in the device's own precision, with whichever kernels it chooses."""
    import torch

    from taxoscope.records.run import Run

    if most_ranks > max(1, torch.cuda.device_count()):
        return print(json.dumps({"skipped": f"needs {most_ranks} GPUs"}))
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = taxoscope.pack("dataset:digits", Path(scratch) / "data"), Path(scratch) / "run"
        overrides = {"tracking.enabled": False, "train.precision": "auto", "train.steps": 300}
        overrides["train.zero_stage"] = stage
        results = taxoscope.train("digits_tida", data, folder, nproc=most_ranks, overrides=overrides)
        figures = {"results": results, "launch": Run(folder).record()["launches"][0]}
    print(json.dumps(figures if results["all"] >= 80 else figures | {"failed": "All is under 80"}))


def _execute(words: list[str], seconds: float, log: Path) -> int | None:
    """The exit status, or None if time ran out. Afterwards this process has no descendant left."""
    import psutil

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay ours, and so cannot keep the GPU
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *words], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        return None
    finally:
        for child in (left := psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(left, _GRACE)


def _figures(output: str) -> dict[str, Any]:
    """The counts in pytest's last line, or else the last JSON object. Libraries may print after either."""
    if totals := re.findall(r"^=+ (.*) in [\d.]+s.* =+$", output, re.MULTILINE):
        return {"tests": {word: int(count) for count, word in re.findall(r"(\d+) (\w+)", totals[-1])}}
    for line in reversed(re.findall(r"^\{.*\}$", output, re.MULTILINE)):
        with suppress(ValueError):
            return json.loads(line)
    return {}


def _run(name: str, check: Check, left: float, log: Path) -> dict[str, Any]:
    command, began = shlex.join(["python", *check.words]), time.monotonic()
    with log.open("a") as file:
        file.write(f"\n### {name}: {command}\n")
    start = log.stat().st_size
    status = _execute(check.words, min(check.limit, left), log)
    output = log.read_bytes()[start:].decode(errors="replace")
    found = {"command": command, "wall_seconds": round(time.monotonic() - began, 1), **_figures(output)}
    if status is None and left < check.limit and not found.get("tests", {}).keys() & {"failed", "error", "errors"}:
        return found | {"not_run": "out of time"}
    if status not in check.good:
        print(*output.splitlines()[-15:], sep="\n")
        stopped = f"stopped after {min(check.limit, left):.3g} s"
        return found | {"failed": stopped if status is None else f"exit status {status}"}
    return found


def run_all(checks: Mapping[str, Check], figures: dict[str, Any], out: Path, deadline: float) -> int:
    """Add each check's result to `figures`, which is on disk before the next begins. Returns the exit status."""
    file, log = out / "gpu-check.json", out / "gpu-check.log"
    figures |= {name: {"not_run": "not reached"} for name in checks}
    for name, check in checks.items():
        if (left := deadline - time.monotonic()) <= 0:
            break
        write_json(file, figures | {name: {"not_run": "began, and did not end"}})
        found = figures[name] = _run(name, check, left, log)
        verdict = (
            f"FAILED, {found['failed']}" if "failed" in found else found.get("not_run", found.get("skipped", "ok"))
        )
        counts = [f"{n} {word}" for word, n in found.get("tests", {}).items() if word != "deselected"]
        counts += [
            f"{'with' if found[key] else 'WITHOUT'} {words}" for key, words in _FAST_PATHS.items() if key in found
        ]
        print(f"{name}: {', '.join([verdict, *counts])} ({found['wall_seconds']:.0f} s)", flush=True)
    write_json(file, figures)
    failed, undone = ([name for name in checks if key in figures[name]] for key in ("failed", "not_run"))
    print(f"Wrote {file} and {log.name}. " + (f"Failed: {', '.join(failed)}." if failed else "Nothing failed."))
    if undone:
        print(f'Time ran out. For the rest: make gpu-check CHECKS="{" ".join(undone)}"')
    return int(bool(failed))


def main(out: Path, names: list[str], total: float, limit: float | None, site: Path) -> int:
    deadline = time.monotonic() + total
    if wheels := install(needs(), FOLDER, site):
        print(f"From the bundle: {', '.join(wheel.partition('-')[0] for wheel in wheels)}.", flush=True)
    sys.path.insert(0, str(site))
    paths = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, TAXOSCOPE_TEST_GPU="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every check compiles the bundle's source again
    for name in [name for name in os.environ if name.startswith("SLURM_")]:  # some checks use the CPU on purpose
        del os.environ[name]

    from .measuring import ON_GPU, machine
    from .suite import GPU_SUITE

    known = plan(GPU_SUITE)
    if unknown := [name for name in names if name not in known]:
        raise Refused(f"There is no check named {', '.join(unknown)}. The checks are {', '.join(known)}.")
    checks = {name: known[name]._replace(limit=limit or known[name].limit) for name in names or known}
    out.mkdir(parents=True, exist_ok=True)
    file = out / "gpu-check.json"
    figures = json.loads(file.read_text()) if names and file.exists() else {}  # a second call adds to the first
    if not figures:
        (out / "gpu-check.log").write_text("")
    figures["machine"] = machine() | {"gpu": ON_GPU, "python": sys.version.split()[0], "from_bundle": wheels}
    print(f"{figures['machine']['device']}, torch {figures['machine']['torch']}", flush=True)
    if ON_GPU:
        return run_all(checks, figures, out, deadline)
    figures |= {name: {"not_run": "no GPU"} for name in checks}
    checks = {name: check for name, check in checks.items() if name not in GPU_SUITE}
    status = run_all(checks, figures, out, deadline)
    skipped = sum(figures[name].get("tests", {}).get("skipped", 0) for name in checks)
    print(f"No GPU was found: {skipped} GPU tests and the benchmarks were skipped, and only the CPU was used.")
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", metavar="check", help="only these, in this order")
    parser.add_argument("--total", type=float, default=TOTAL, help="seconds for everything")
    parser.add_argument("--limit", type=float, help="seconds for each check, in place of its own limit")
    options = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running check ends too
    with tempfile.TemporaryDirectory(prefix="taxoscope-wheels-") as site:
        try:
            sys.exit(main(**options, site=Path(site)))
        except Refused as refusal:
            parser.exit(2, f"{refusal}\n")
