"""`make gpu-bundle` on wheels made here, and `make gpu-check` on checks that only print, fail or hang."""

import json
import os
import subprocess
import sys
import zipfile
from contextlib import closing
from unittest import mock

import psutil
import pytest
from helpers import ROOT, command, wait_until

from benchmarks import gpu_bundle
from benchmarks.gpu_bundle import Refused, install, replace
from benchmarks.gpu_check import plan
from benchmarks.suite import GPU_SUITE

# In a process of its own, since the runner kills every descendant.
RUNNER = """
import json, pathlib, sys, time
from benchmarks.gpu_check import Check, run_all
checks = {name: Check(*check) for name, check in json.loads(sys.argv[1]).items()}
sys.exit(run_all(checks, {}, pathlib.Path(sys.argv[2]), time.monotonic() + float(sys.argv[3])))
"""
HANG = "import time; print('hanging'); time.sleep(600)"


def wheel(folder, name, version, *requires):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        archive.writestr(f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {need}" for need in requires]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
        archive.writestr(f"{name}.py", "")
    return path.name


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def running(out, checks, total=600):
    return [sys.executable, "-c", RUNNER, json.dumps(checks), str(out), str(total)]


def results(out):
    found = json.loads((out / "gpu-check.json").read_text())
    return {name: {k: v for k, v in one.items() if k not in ("command", "wall_seconds")} for name, one in found.items()}


def test_both_start_on_the_standard_library_alone():
    for module in ("gpu_bundle", "gpu_check"):
        assert "usage" in command("-S", "-m", f"benchmarks.{module}", "-h", prefix=[sys.executable], cwd=ROOT).stdout


def test_fetching_follows_dependencies_and_leaves_the_machines_own(tmp_path, monkeypatch):
    index = tmp_path / "index"
    wanted = [wheel(index, "top", "1.0", "core==2.0", "torch", "docs; extra == 'all'"), wheel(index, "core", "2.0")]
    wheel(index, "core", "3.0"), wheel(index, "torch", "99.0"), wheel(index, "docs", "1.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    gpu_bundle.fetch(["top", "numpy>=2"], tmp_path / "got", "3.12", "x86_64")
    assert names(tmp_path / "got") == sorted(wanted)


def test_gathering_again_replaces_only_its_own_wheels(tmp_path):
    bundle = tmp_path / "bundle"
    theirs = wheel(bundle, "theirs", "1.0")
    wheel(tmp_path / "first", "kept", "1.0"), wheel(tmp_path / "first", "dropped", "1.0")
    replace(bundle, tmp_path / "first", 10**6)
    newer = wheel(tmp_path / "second", "kept", "2.0")
    size = replace(bundle, tmp_path / "second", 10**6)
    assert names(bundle) == [newer, theirs, "written.txt"]
    assert size == sum(path.stat().st_size for path in bundle.iterdir())
    with pytest.raises(Refused, match="must stay under"):
        replace(bundle, tmp_path / "first", size)
    wheel(tmp_path / "third", "theirs", "2.0")
    with pytest.raises(Refused, match=f"Move away {theirs}"):
        replace(bundle, tmp_path / "third", 10**6)
    assert names(bundle) == [newer, theirs, "written.txt"]


def test_only_what_is_absent_or_too_old_is_installed(tmp_path):
    bundle = tmp_path / "bundle"
    wanted = [wheel(bundle, "absent", "1.10", "pluggy>=99", "pytest>=1"), wheel(bundle, "pluggy", "99.0")]
    wheel(bundle, "pytest", "99.0"), wheel(bundle, "unasked", "1.0")
    assert install(["absent>=1.9"], bundle, tmp_path / "site") == wanted
    assert names(tmp_path / "site", "*.py") == ["absent.py", "pluggy.py"]
    assert install(gpu_bundle.needs(), tmp_path / "no-bundle", tmp_path / "unused") == []


def test_all_that_is_missing_is_named_at_once_and_numpy_is_never_shadowed(tmp_path):
    wheel(tmp_path, "numpy", "99.0"), wheel(tmp_path, "top", "1.0", "below", "core==1.0"), wheel(tmp_path, "core", "2")
    with pytest.raises(Refused, match=r"lacks absent, below, core==1.0, numpy>=99 \(it has [\d.]+\)\. "):
        install(["numpy>=99", "top", "absent"], tmp_path, tmp_path / "site")
    assert not (tmp_path / "site").exists()


def test_it_starts_with_nothing_but_the_standard_library():
    usage = command("--help", prefix=[sys.executable, "-S", "-m", "benchmarks.gpu_check"], cwd=ROOT).stdout
    assert "--limit" in usage


def test_the_most_telling_checks_come_first():
    order = list(plan(dict.fromkeys(["saving", "decoding", "cifar_step", "imagenet_step"], "")))
    first = "kernel_tests graph_tests training imagenet_step cifar_step decoding trainer_tests other_tests"
    assert order == [*first.split(), "two_gpus", "saving"]


def test_every_gpu_test_is_collected_with_only_what_the_bundle_brings(tmp_path):
    absent = {*gpu_bundle._UNUSED, "botocore", "faiss", "megadetector", "moto", "onnxruntime", "pandas", "playwright"}
    blocked = {name.replace("-", "_"): None for name in absent}
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({blocked})")
    words = [word for word in plan(GPU_SUITE)["other_tests"].words if not word.startswith("--ignore=") and word != "-v"]
    paths = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    listed = command(*words, "--collect-only", "-q", prefix=[sys.executable], cwd=ROOT, env=paths).stdout
    files = {line.partition("::")[0].rpartition("/")[2] for line in listed.splitlines() if "::" in line}
    assert files >= {"test_fused.py", "test_operators.py", "test_views.py", "test_graphs.py", "test_on_gpu.py"}


def watched_steps(data, run, graphs):
    import torch.distributed as dist

    from benchmarks.step import paths_taken
    from taxoscope.kernels.operators import choose
    from taxoscope.trainer import recipes
    from taxoscope.trainer.assembly import make_loop, make_method
    from taxoscope.trainer.job import prepare
    from taxoscope.trainer.ranks.group import join

    job = prepare(recipes.load("digits_tida", {"train.batch_size": 4, "train.steps": 9}), str(data), run, 1)
    with join(dist.HashStore()) as group, mock.patch.dict(os.environ, TAXOSCOPE_GRAPHS=graphs):
        loop = make_loop(job, group, make_method(job, group, choose(group.device)), start=None)
        with closing(loop.steps(0, lambda: False)) as steps:
            next(steps)
            return paths_taken(lambda: next(steps))


def test_a_steps_figures_say_whether_graphs_and_kernels_ran(pretend_gpu, digits, tmp_path):
    fast, plain = (pretend_gpu(watched_steps, digits, tmp_path, graphs) for graphs in "10")
    assert (fast["cuda_graphs"], plain["cuda_graphs"], fast["fused_kernels"]) == (True, False, True)
    assert any("sinkhorn" in name for name in fast["kernels_launched"])


def test_a_hang_or_a_failure_costs_only_its_own_check(tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent")
    (tmp_path / "test_skipped.py").write_text("import pytest\ndef test(): pytest.skip()")
    orphan = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    checks = {
        "orphan": [["-c", orphan], 600],
        "hang": [["-c", HANG], 0.5],
        "tests": [["-m", "pytest", "--continue-on-collection-errors", str(tmp_path)], 600],
        "figures": [["-c", """print('{"ratio": 2, "cuda_graphs": false}'); print('{a late warning}')"""], 600],
    }
    done = command(prefix=running(tmp_path, checks), cwd=ROOT, status=1, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert results(tmp_path) == {
        "orphan": {},
        "hang": {"failed": "stopped after 0.5 s"},
        "tests": {"tests": {"skipped": 1, "error": 1}, "failed": "exit status 1"},
        "figures": {"ratio": 2, "cuda_graphs": False},
    }
    assert "Failed: hang, tests." in done.stdout and "figures: ok, WITHOUT CUDA graphs" in done.stdout
    assert not psutil.pid_exists(int((tmp_path / "gpu-check.log").read_text().splitlines()[2]))


def test_when_time_is_up_it_names_the_rest(tmp_path):
    checks = {"cut": [["-c", HANG], 600], "late": [["-c", ""], 600]}
    assert 'CHECKS="cut late"' in command(prefix=running(tmp_path, checks, total=1), cwd=ROOT).stdout
    assert results(tmp_path) == {"cut": {"not_run": "out of time"}, "late": {"not_run": "not reached"}}


def test_a_kill_loses_only_the_check_in_progress(tmp_path):
    checks = {"first": [["-c", """print('{"ratio": 2}')"""], 600], "second": [["-c", HANG], 600]}
    with subprocess.Popen(running(tmp_path, checks), cwd=ROOT, start_new_session=True) as process:
        try:
            wait_until(lambda: (log := tmp_path / "gpu-check.log").exists() and log.read_text().endswith("hanging\n"))
        finally:
            os.killpg(process.pid, 9)
    assert results(tmp_path) == {"first": {"ratio": 2}, "second": {"not_run": "began, and did not end"}}
