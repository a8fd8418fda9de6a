"""Exact nearest neighbours of unit vectors, by Faiss. No other file imports it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..console import progress
from .collectives import ALONE, Ranks
from .cuda_support import has_usable_gpu

_CELLS = {"cpu": 2**24, "cuda": 2**28}  # of one block of similarities, without Faiss
_BETWEEN_SIGNS = 2**29  # pairs of a query and a row that are compared between two signs of progress
_OLDEST_GPU = (7, 0)  # faiss-gpu holds machine code from here to 9.0, and PTX for later ones


@cache
def _faiss() -> Any:
    try:
        import faiss
    except ImportError:
        return None
    return faiss


@cache
def _gpu_resources() -> Any:
    return _faiss().StandardGpuResources()


def _gpu() -> int | None:
    """Return this rank's own GPU, if Faiss can use it. Faiss aborts on a CUDA error, so torch is asked first."""
    if not (has_usable_gpu() and _faiss().get_num_gpus()):
        return None
    gpu = torch.cuda.current_device()
    return gpu if torch.cuda.get_device_capability(gpu) >= _OLDEST_GPU else None


def engine() -> str:
    if not _faiss():
        return "torch, since Faiss is not installed"
    return "Faiss on the CPU" if _gpu() is None else "Faiss on the GPU"


class Index:
    """Rows to search among. Torch searches those that are on a GPU which Faiss cannot use."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self._index = rows, None
        if (faiss := _faiss()) and ((gpu := _gpu()) is not None or not rows.is_cuda):
            index = faiss.IndexFlatIP(rows.shape[1])
            self._index = index if gpu is None else faiss.index_cpu_to_gpu(_gpu_resources(), gpu, index)
            self._index.add(rows.cpu().contiguous().numpy())

    def search(self, queries: Tensor, count: int) -> Tensor:
        """Return the (queries, count) indices of the nearest rows by inner product, on the queries' device."""
        if self._index:
            found = self._index.search(queries.cpu().contiguous().numpy(), count)[1]
            return torch.from_numpy(found).to(queries.device)
        parts = queries.split(_CELLS[queries.device.type] // len(self._rows) + 1)
        return torch.cat([(part @ self._rows.T).topk(count).indices for part in parts])


def search(queries: Tensor, rows: Tensor, count: int, ranks: Ranks = ALONE) -> Tensor:
    """Return the (queries, count) indices of the nearest `rows`. All ranks give the same, and each does its share."""
    index, own = Index(rows), queries[ranks.share(len(queries))]
    parts, found = own.split(max(1024, _BETWEEN_SIGNS // max(1, len(rows)))), []
    with progress("Finding neighbours", len(parts) * (len(parts) > 1)) as show:
        for part in parts:
            found.append(index.search(part, count))
            show(len(found), "")
    return ranks.gather(torch.cat(found), len(queries))


def nearest(rows: Tensor, count: int, ranks: Ranks = ALONE) -> Tensor:
    """Return the (rows, count) indices of each row's nearest others, or of all others if they are fewer."""
    found = search(rows, rows, min(count + 1, len(rows)), ranks)
    own = found == torch.arange(len(rows), device=rows.device)[:, None]  # not always first: a copy ties with it
    return found.gather(1, own.to(torch.int8).argsort(dim=1, stable=True)[:, :-1])
