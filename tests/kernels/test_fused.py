"""Registering, building, loading and falling back."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from taxoscope.kernels import compiler, fused_affinity, fused_rows, operators

needs_nvrtc = pytest.mark.skipif(not torch.version.cuda, reason="this torch brings no NVRTC")
CPU = torch.device("cpu")


def test_opcheck(fused_device):
    def random(*shape):
        return torch.rand(shape, device=fused_device) + 0.1

    cases = {
        fused_affinity.operator: (random(2, 3, 4).requires_grad_(), random(7, 4).requires_grad_(), [2, 5], True),
        fused_rows.sinkhorn_operator: (random(2, 3, 7), random(2, 7), [2, 5], 0.05, 2, 0, 1),
        fused_rows.cross_entropy_operator: (
            random(3, 9).requires_grad_(),
            random(3, 7),
            random(3),
            [2, 5, 2],
            [0, 2, 0],
        ),
    }
    for operator, arguments in cases.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_wrong_shapes_are_refused_and_no_rows_are_fine(fused_device):
    x, fused = torch.ones(3, 4, device=fused_device), operators.fused()
    with pytest.raises(RuntimeError, match="shapes disagree"):
        fused.affinity(x[None], x, [4], False)
    with pytest.raises(RuntimeError, match="outside the targets"):
        fused.soft_cross_entropy(x, x, x[:, 0], [4], [1])
    assert fused.affinity(x[None, :0], x, [3], True).shape == (0, 3)


def same_in_either_order_of_threads(driver):
    results = []
    for backwards in (1, 0):
        driver.run_backwards(backwards)
        results.append(operators._exercise(operators.fused(), CPU, [3, 1030]))
    return all(map(torch.equal, *results))


def test_the_order_of_threads_changes_no_bit(emulate):
    assert same_in_either_order_of_threads(emulate())


def test_kernels_that_check_out_are_used(fused_device):
    assert operators.checked(fused_device).name == "fused"


def test_a_missing_barrier_shows_in_the_emulator_and_its_kernel_is_replaced(emulate, build_driver, capsys):
    racy = compiler.source().replace("depth);\n      __syncthreads();", "depth);")
    assert not same_in_either_order_of_threads(emulate(build_driver("racy", source=racy)))
    chosen = operators.checked(CPU)
    assert chosen.name == "torch" and "disagree" in chosen.reason and "disagree" in capsys.readouterr().err


def test_under_address_sanitizer(build_driver):
    runtimes = [subprocess.getoutput(f"g++ -print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    if not Path(runtimes[0]).exists():
        pytest.skip("needs g++'s AddressSanitizer")
    environment = {
        "EMULATED_DRIVER": str(build_driver("sanitized", "-fsanitize=address")),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0",
        "PYTHONMALLOC": "malloc",  # so that reading past a kernel's packed argument is caught too
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    files = [Path(__file__).with_name(name) for name in ("test_operators.py", "test_views.py")]
    tests = [sys.executable, "-m", "pytest", "-qs", *files, "-k", "emulated and not opcheck"]
    done = subprocess.run(tests, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.slow
def test_ranks_compile_together_and_then_use_the_cache(tmp_path, monkeypatch, architecture):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        (code,) = set(pool.map(compiler.cubin, [architecture] * 3))
    assert code.startswith(b"\x7fELF") and b"sinkhorn_columns" in code
    (cached,) = (tmp_path / "taxoscope/kernels").iterdir()
    cached.write_bytes(cached.read_bytes()[:999])
    assert compiler.cubin(architecture) == code
    monkeypatch.setattr(compiler, "_compile", None)
    assert compiler.cubin(architecture) == code


@needs_nvrtc
def test_a_failed_build_falls_back_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "source", lambda: "not C++")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    chosen = operators.checked(CPU)
    assert chosen.name == "torch" and "NVRTC failed" in chosen.reason


@pytest.mark.gpu
def test_a_cuda_graph_on_another_stream_repeats_the_eager_bits():
    fused, sizes = operators.fused(), [100, 20, 200]
    features, prototypes = (
        torch.randn(shape, device="cuda", requires_grad=True) for shape in ((3, 512, 512), (320, 512))
    )
    prior, temperatures = torch.zeros(2, 320, device="cuda"), torch.full((512,), 0.1, device="cuda")

    def step():
        logits = fused.affinity(features, prototypes, sizes, True)
        targets = fused.sinkhorn(logits[:, :320].unflatten(0, (2, 256)), prior, sizes, 0.05, 3).flatten(0, 1)
        losses = fused.soft_cross_entropy(logits, targets, temperatures, [*sizes, 100, 100], [0, 100, 120, 0, 0])
        return losses.detach(), *torch.autograd.grad(losses.sum(), [features, prototypes])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    features.data.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))
