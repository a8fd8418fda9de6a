"""What one rank computes and holds outside the backbone, as ranks are added at 256 rows each.

python -m benchmarks.division [CLASSES ...]

The other ranks are torch's fake process group, so these are counts and not times. `contrast` is SimGCD's two
contrastive losses, which grow with the columns, and the other figures leave them out.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from taxoscope.data.loading.loader import Batch, Rows
from taxoscope.data.split import Pools
from taxoscope.kernels.collectives import Ranks
from taxoscope.kernels.operators import TORCH
from taxoscope.methods.backbones.building import Architecture, Backbone
from taxoscope.methods.gcd import losses
from taxoscope.methods.lookup import method_class
from taxoscope.methods.method import Context
from taxoscope.trainer import recipes

from .measuring import report

ROWS, SIDE = 256, 16  # The features are the 768 values of an image.


class Memory(TorchDispatchMode):
    """Follows the bytes of all tensors that are made within it."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **(keywords or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if id(storage) not in given:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.held.values()))
        return result


@contextmanager
def first_of(count: int) -> Iterator[Ranks]:
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield Ranks(0, count)
    finally:
        dist.destroy_process_group()


def count_step(recipe: str, classes: int, ranks: Ranks, side: int = SIDE) -> dict[str, float]:
    """Count one forward and backward pass of a recipe's method, on a backbone that only flattens its images."""
    with patch("taxoscope.methods.backbones.building._network", return_value=nn.Flatten()):
        plain = Architecture(name="", options={}, image_size=side, stem="standard", mean=(0, 0, 0), std=(1, 1, 1))
        backbone = Backbone(plain)
    settings, known = recipes.load(recipe).method, classes // 2
    labels = np.concatenate([np.arange(known), np.full(known, -1)])
    pools = Pools(np.arange(known), np.arange(known, 2 * known), labels, tuple(map(str, range(known))))
    with redirect_stderr(StringIO()):  # TIDA warns of a batch that is smaller than its prototypes.
        context = Context(classes, pools, 0, 100, ROWS * ranks.count, ranks, TORCH)
        method = method_class(settings.name)(backbone, settings, context)
    rows = {}
    for pool, stream in method.streams.items():
        own = range(stream.size)[ranks.share(stream.size)]
        ids = torch.from_numpy(np.resize(getattr(pools, pool), len(own) + stream.lookahead))
        views = torch.rand(len(stream.views), len(ids), 3, side, side, requires_grad=True)
        rows[pool] = Rows(own, stream.size, ids, torch.from_numpy(labels)[ids], views)
    with FlopCounterMode(display=False) as flops, Memory() as memory:
        method(Batch(0, rows)).terms.sum().backward()
    return {"gflop": flops.get_total_flops() / 1e9, "peak_gb": memory.peak / 2**30}


def measure(classes: int, count: int, side: int = SIDE) -> dict[str, dict[str, float]]:
    with first_of(count) as ranks:
        tida, whole = (count_step(f"imagenet1k_{name}", classes, ranks, side) for name in ("tida", "simgcd"))
        with patch.object(losses, "contrast", lambda projections, *_: projections.sum()):
            rest = count_step("imagenet1k_simgcd", classes, ranks, side)
    return {"tida": tida, "simgcd": rest, "contrast": {"gflop": whole["gflop"] - rest["gflop"]}, "whole_simgcd": whole}


def growth(classes: int, side: int = SIDE) -> dict[str, dict[str, tuple[float, float, float]]]:
    """Return each figure on 8 ranks and on 64, and their ratio."""
    few, many = measure(classes, 8, side), measure(classes, 64, side)
    return {part: {key: (a, b := many[part][key], b / a) for key, a in few[part].items()} for part in few}


if __name__ == "__main__":
    report({classes: growth(int(classes)) for classes in sys.argv[1:] or ("1000", "10000")})
