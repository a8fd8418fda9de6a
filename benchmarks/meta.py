"""The cost of Taxo-GCD's second-order step beside SimGCD's, and how the tree head grows.

python -m benchmarks.meta step [BACKBONE SIDE BATCH]
python -m benchmarks.meta tree TAXONOMY.csv
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.methods.gcd.tree_head import TreeHead
from taxoscope.methods.tree import Tree

from .measuring import DEVICE, apart, peak_gb, race, ratio, report, used_gb
from .setups import real_loop

ROWS = 256


@contextmanager
def stepper(method: str, backbone: str, side: str, batch: str) -> Iterator[Callable[[], object]]:
    settings = {"model.backbone": backbone, "model.image_size": side, "train.batch_size": batch}
    with real_loop(f"cifar100_hier_{method}", settings | {"method.initialise": "random"}) as loop:
        steps = loop.steps(0, told_to_stop=lambda: False)
        yield lambda: next(steps)


def step(backbone: str = "facebook/dinov2-small", side: str = "126", batch: str = "64") -> dict[str, Any]:
    """Whole steps from images, so with the trunk and without its cache."""
    peaks = {method: apart("meta", "peak", method, backbone, side, batch) for method in ("simgcd", "taxogcd")}
    with stepper("simgcd", backbone, side, batch) as first, stepper("taxogcd", backbone, side, batch) as second:
        times = race({"simgcd": first, "taxogcd": second}, rounds=3)
    ratios = {"time_ratio": ratio(times, "taxogcd", "simgcd"), "memory_ratio": peaks["taxogcd"] / peaks["simgcd"]}
    return {"seconds": times, "peak_gb": peaks, **ratios}


def peak(*arguments: str) -> float:
    with stepper(*arguments) as work:
        work(), work()
    return peak_gb()


def head(file: str, thinning: str, rows: str) -> dict[str, float]:
    """Both losses and their gradients, on the part of a tree that holds every n-th leaf."""
    whole = Taxonomy.read(Path(file))
    leaves = whole.leaves[:: int(thinning)]
    kept = {whole.names[node] for node in whole.paths[[whole.index[leaf] for leaf in leaves]].ravel()}
    taxonomy = Taxonomy([edge for edge in whole.edges if edge[1] in kept])
    tree_head = TreeHead(Tree(taxonomy, leaves), 384, conditional=True).to(DEVICE)
    features, labels = (
        torch.randn(int(rows), 384, device=DEVICE),
        torch.randint(len(leaves), (int(rows),), device=DEVICE),
    )
    stops = torch.rand(len(taxonomy.names), int(rows), device=DEVICE) < 0.1
    stops[0] = False

    def work() -> None:
        sum(tree_head.losses(features, labels, stops).values()).backward()

    before = used_gb()
    taken = median(race({"head": work}, rounds=5)["head"])
    cells = stops.numel()
    return {
        "nodes": len(stops),
        "rows": int(rows),
        "nanoseconds_per_cell": 1e9 * taken / cells,
        "bytes_per_cell": (peak_gb() - before) * 2**30 / cells,
    }


def tree(file: str) -> list[dict[str, float]]:
    return [apart("meta", "head", file, thinning, rows) for thinning, rows in ((10, ROWS), (1, ROWS), (1, 4 * ROWS))]


if __name__ == "__main__":
    report({"step": step, "peak": peak, "tree": tree, "head": head}[sys.argv[1]](*sys.argv[2:]))
