"""Faults that are planted in the product, or in a few lines, must show on the pretend GPU."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import SHORT

import taxoscope
from pretend_gpu import GPU, Fault


def ones(*shape):
    return torch.ones(shape or 3, device="cuda")


def wait_while_recording():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ones().sum().item()


def replay_after_a_free():
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x + 1
    del x
    graph.replay()


def read_before_the_copy_ends():
    torch.zeros(3, pin_memory=True).copy_(ones(), non_blocking=True).numpy()


def fill_the_memory():
    GPU.capacity = GPU.reserved() + 2**20
    ones(1024, 1024)


def attempt(line):
    eval(line)


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("ones() + torch.ones(3)", RuntimeError, "same device"),
        ("torch.ones(3)[ones().long()]", RuntimeError, "same device"),
        ("torch.ones(()).add_(ones().sum())", RuntimeError, "same device"),
        ("torch.nn.Linear(3, 1)(ones())", RuntimeError, "same device"),
        ("ones().numpy()", TypeError, "Tensor.cpu"),
        ("ones().normal_(generator=torch.Generator())", RuntimeError, "generator"),
        ("torch.ones(3, device='cuda:1')", Fault, "uses cuda:1"),
        ("wait_while_recording()", RuntimeError, "capturing"),
        ("replay_after_a_free()", Fault, "has been freed"),
        ("read_before_the_copy_ends()", Fault, "without waiting"),
        ("fill_the_memory()", torch.OutOfMemoryError, "out of memory"),
    ],
)
def test_a_wrong_line(pretend_gpu, line, error, words):
    with pytest.raises(error, match=words):
        pretend_gpu(attempt, line)


def counted(line):
    x, host = ones(), torch.ones(3)  # noqa: F841
    with GPU.counting() as counts:
        eval(line)
    return [counts["training", what] for what in ("launches", "uploads", "synchronisations")]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("(x * 2 + torch.tensor(1.0)).view(1, 3)", [2, 0, 0]),
        ("host.pin_memory().to('cuda', non_blocking=True)", [0, 1, 0]),
        ("host.cuda()", [0, 1, 1]),
        ("torch.tensor(1.0, device='cuda')", [0, 1, 1]),
        ("x[[0, 1]]", [1, 1, 1]),
        ("x[x > 0]", [2, 0, 1]),
        ("x.tolist()", [0, 0, 1]),
        ("bool(x[0])", [1, 0, 1]),
        ("torch._foreach_add_([x, x], 1)", [1, 0, 0]),
        ("torch._foreach_add_([x, x.double()], 1)", [3, 0, 0]),
    ],
)
def test_what_a_line_costs(pretend_gpu, line, expected):
    assert pretend_gpu(counted, line) == expected


def replayed():
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) * 2 + 1
    seen = [x.tolist()]
    for value in (3, 5):
        x.fill_(value)
        graph.replay()
        seen.append(y.tolist())
    return seen


def test_recording_computes_nothing_and_a_replay_reads_the_same_memory(pretend_gpu):
    assert pretend_gpu(replayed) == [[1] * 3, [9] * 3, [13] * 3]


PLANTED = {
    "indices left on the host": ("taxoscope.methods.tida.method.upload", lambda array, _: torch.from_numpy(array)),
    "no wait for the loader": ("pretend_gpu.device.Stream.wait_event", lambda *_: None),
    "no record_stream": ("torch.Tensor.record_stream", lambda *_: None),
    "a save that does not wait for its copy": ("pretend_gpu.device.Event.synchronize", lambda *_: None),
    "scores that stay on the device": ("taxoscope.kernels.collectives.Ranks.sum", lambda _, x: _stuck_in_scoring(x)),
}


def _stuck_in_scoring(tensor):
    scoring = sys._getframe(2).f_globals["__name__"] == "taxoscope.evaluation.scoring"
    return SimpleNamespace(cpu=lambda: tensor) if scoring else tensor


def train_with(fault, data, run):
    settings = SHORT | {"train.steps": 5, "train.batch_size": 4, "log.every": 5, "checkpoint.every": 2}
    try:
        with mock.patch(*PLANTED[fault]):
            taxoscope.train("digits_tida", data, run, overrides=settings)
    finally:
        torch.cuda.synchronize()
        GPU.faults.clear()


@pytest.mark.parametrize(
    ("fault", "words"),
    list(zip(PLANTED, ["same device", "waiting for the stream", "record_stream", "its copy", "to numpy"], strict=True)),
)
def test_a_fault_in_a_run(pretend_gpu, digits, tmp_path, fault, words):
    with pytest.raises((Fault, RuntimeError, TypeError), match=words):
        pretend_gpu(train_with, fault, digits, tmp_path / "run")
