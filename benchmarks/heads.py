"""Heads and losses alone, from features to gradients, in each form.

python -m benchmarks.heads CLASSES BATCH [time | compiled | memory | bandwidth]
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from taxoscope.data.loading.pixels import upload
from taxoscope.kernels.operators import TORCH, Operators, choose
from taxoscope.methods.settings import TidaSettings
from taxoscope.methods.tida.heads import Heads
from taxoscope.methods.tida.targets import draw_mixing

from . import eager
from .measuring import DEVICE, ON_GPU, apart, peak_gb, race, ratio, report, seconds, used_gb

WIDTH = 512


class Problem:
    def __init__(self, classes: int, batch: int) -> None:
        torch.manual_seed(0)
        self.sizes, self.batch = [classes, classes // 5, 2 * classes], batch
        self.weak = torch.randn(3, 3, batch, WIDTH, device=DEVICE)
        self.features = torch.randn(3, 4 * batch, WIDTH, device=DEVICE, requires_grad=True)
        self.prototypes = torch.randn(sum(self.sizes), WIDTH, device=DEVICE, requires_grad=True)
        self.labels = torch.randint(classes // 2, (batch,), device=DEVICE)
        self.temperatures = torch.full((4 * (batch + 1),), 0.1, device=DEVICE)
        self.weight, rows = draw_mixing(0, 0, range(batch), 0.75)
        self.rows = upload(rows, DEVICE)

    def _differentiated(self, loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def step() -> Tensor:
            total = loss()
            torch.autograd.grad(total, [self.features, self.prototypes])
            return total.detach()

        return step

    def eager(self) -> Callable[[], Tensor]:
        batch = self.batch
        rows = (self.rows // (batch + 1) * batch + self.rows % (batch + 1) % batch)[:, : 3 * batch]

        def loss() -> Tensor:
            levels = list(self.prototypes.split(self.sizes))
            weak, strong = eager.targets(self.weak.flatten(1, 2), levels, self.labels)
            return eager.loss(self.features, levels, weak, strong, self.temperatures, rows, self.weight)

        return self._differentiated(loss)

    def ours(self, operators: Operators, compiled: bool = False) -> Callable[[], Tensor]:
        heads, batch = Heads(TidaSettings(), self.sizes, self.sizes[0] // 2, operators), self.batch
        positions = torch.arange(batch + 1, device=DEVICE) % batch
        prior, labels = torch.zeros(2, sum(self.sizes), device=DEVICE), self.labels[positions]

        def loss() -> Tensor:
            with torch.no_grad():
                table = heads.targets(heads.cosines(self.weak, self.prototypes), prior, labels)
            losses = heads.losses(self.features, self.prototypes, table, self.temperatures, self.rows, self.weight)
            return losses[: 3 * batch].sum() / (3 * batch) + 0.33 * losses[3 * batch :, :3].sum() / batch

        return self._differentiated(torch.compile(loss) if compiled else loss)


def bandwidth(problem: Problem) -> dict[str, Any]:
    """Each streaming pass over the time that a copy of as many bytes takes. The products are cuBLAS's."""
    operators, sizes, rows = choose(DEVICE), problem.sizes, problem.batch
    logits = torch.rand(rows, sum(sizes), device=DEVICE, requires_grad=True)
    targets, spare = torch.rand_like(logits), torch.empty_like(logits)
    arguments = logits, targets, problem.temperatures[:rows], sizes, [0, sizes[0], sizes[0] + sizes[1]]
    losses, prior = operators.soft_cross_entropy(*arguments), torch.zeros(1, sum(sizes), device=DEVICE)
    works: dict[str, Callable[[], object]] = {
        "copy": lambda: spare.copy_(targets),
        "sinkhorn": lambda: operators.sinkhorn(targets[None], prior, sizes, 0.05, 3),
        "cross_entropy": lambda: operators.soft_cross_entropy(*arguments),
        "cross_entropy_backward": lambda: torch.autograd.grad(losses, logits, losses, retain_graph=True),
    }
    times = race(works, rounds=5, calls=10)
    crossings = {"sinkhorn": 7, "cross_entropy": 2, "cross_entropy_backward": 3}  # of the matrix; a copy makes 2
    return {"seconds": times} | {
        f"{name}_over_floor": ratio(times, name, "copy") * 2 / n for name, n in crossings.items()
    }


def main(classes: str, batch: str, mode: str = "time") -> Any:
    if mode == "memory":
        ours, plain = (apart("heads", classes, batch, f"memory-{form}") for form in ("ours", "eager"))
        return {"ours": ours, "eager": plain, "ours_over_eager": {name: ours[name] / plain[name] for name in ours}}
    problem, operators = Problem(int(classes), int(batch)), choose(DEVICE)
    if mode == "bandwidth":
        return bandwidth(problem)
    works = {"ours": problem.ours(operators), "eager": problem.eager()}
    if mode.startswith("memory-"):
        before = used_gb()
        return {"first_call_seconds": seconds(works[mode.removeprefix("memory-")]), "gb": peak_gb() - before}
    if ON_GPU:
        works["torch_form"] = problem.ours(TORCH)
    if mode == "compiled":
        works["compiled"] = problem.ours(TORCH, compiled=True)
    losses = {name: work().item() for name, work in works.items()}
    small = int(classes) <= 1000
    times = race(works, rounds=7 if small else 2, calls=20 if small else 1)
    return {
        "kernels": operators.name,
        "seconds": times,
        **{f"{name}_over_ours": ratio(times, name, "ours") for name in works if name != "ours"},
        "largest_relative_difference_of_losses": max(abs(loss / losses["eager"] - 1) for loss in losses.values()),
    }


if __name__ == "__main__":
    report(main(*sys.argv[1:]))
