"""The prototypes' k-means on one rank and on two, with one thread each.

python -m benchmarks.kmeans [CLASSES ROWS WIDTH]
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F

from taxoscope.kernels.collectives import Ranks
from taxoscope.kernels.kmeans import kmeans

from .measuring import peak_gb, report, seconds


def _rank(index: int, count: int, folder: str, classes: int, rows: int, width: int) -> None:
    """Half of the classes are known, as in the papers."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(index))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=count)
    torch.manual_seed(0)
    ranks, truth = Ranks(index, count), F.normalize(torch.randn(classes, width))
    points = torch.randn(rows, width).mul_(0.5 / width**0.5).add_(truth[torch.randint(classes, (rows,))])
    own, found = F.normalize(points[ranks.share(rows)]), []
    del points
    dist.barrier()
    taken = seconds(lambda: found.append(kmeans(own, classes, 0, ranks, pinned=5 * truth[: classes // 2])))
    figures = {"seconds": taken, "peak_gb": peak_gb()}
    recovered = torch.cat([(part @ found[0].T).amax(dim=1) > 0.9 for part in truth.split(256)]).float().mean()
    Path(folder, f"{index}.json").write_text(json.dumps(figures | {"classes_found": float(recovered)}))
    dist.barrier()


def measure(count: int, *sizes: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (count, folder, *sizes), count)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


if __name__ == "__main__":
    one, two = (measure(count, *map(int, sys.argv[1:] or (10_000, 100_000, 64))) for count in (1, 2))
    report({"one_rank": one, "two_ranks": two, "speed_up": one["seconds"] / two["seconds"]})
