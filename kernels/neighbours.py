"""Nearest neighbours of unit vectors, by Faiss. No other file imports it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import progress
from .collectives import ALONE, Ranks
from .cuda_support import has_usable_gpu
from .kmeans import Rows, refine

_CELLS = {"cpu": 2**24, "cuda": 2**28}  # of one block of similarities, without Faiss
_BETWEEN_SIGNS = 2**29  # pairs of a query and a row that are compared between two signs of progress
_OLDEST_GPU = (7, 0)  # faiss-gpu holds machine code from here to 9.0, and PTX for later ones
EXACT_UP_TO = 8192  # rows. Among more, a CPU is faster with an inverted file.
_LIST, _PROBES = 128, 12  # the rows in one list of that file, and the most lists that a query looks in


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


def _inverted_file(rows: Tensor) -> Any:
    """Return an empty index with a list for each centre of a short k-means, which starts from evenly spaced rows."""
    faiss, lists = _faiss(), len(rows) // _LIST
    centres = F.normalize(refine(Rows.of(rows[:: _LIST // 32]), F.normalize(rows[::_LIST][:lists]), rounds=2))
    (quantiser := faiss.IndexFlatIP(rows.shape[1])).add(centres.numpy())
    return faiss.IndexIVFFlat(quantiser, rows.shape[1], lists, faiss.METRIC_INNER_PRODUCT)


class Index:
    """Rows to search among. Torch searches those that are on a GPU which Faiss cannot use.

    Unless it must be `exact`, a CPU searches many rows approximately.
    """

    def __init__(self, rows: Tensor, exact: bool = True) -> None:
        self._rows, self._index, self.approximate = rows, None, False
        if (faiss := _faiss()) and ((gpu := _gpu()) is not None or not rows.is_cuda):
            self.approximate = not exact and gpu is None and len(rows) > EXACT_UP_TO
            index = _inverted_file(rows) if self.approximate else faiss.IndexFlatIP(rows.shape[1])
            self._index = index if gpu is None else faiss.index_cpu_to_gpu(_gpu_resources(), gpu, index)
            self._index.add(rows.cpu().contiguous().numpy())

    def _by_torch(self, queries: Tensor, count: int) -> Tensor:
        parts = queries.split(_CELLS[queries.device.type] // len(self._rows) + 1)
        return torch.cat([(part @ self._rows.T).topk(count).indices for part in parts])

    def search(self, queries: Tensor, count: int) -> Tensor:
        """Return the (queries, count) indices of the nearest rows by inner product, on the queries' device."""
        if not self._index:
            return self._by_torch(queries, count)
        given = queries.cpu().contiguous().numpy()
        if not self.approximate:
            return torch.from_numpy(self._index.search(given, count)[1]).to(queries.device)
        # Queries of one list go together, so that the lists that they read stay in the processor's cache.
        self._index.nprobe = min(_PROBES, 2 * count)  # The very nearest rows lie in the first few lists.
        likeness, lists = self._index.quantizer.search(given, self._index.nprobe)
        order = lists[:, 0].argsort(kind="stable")
        found = self._index.search_preassigned(given[order], count, lists[order], likeness[order])[1][order.argsort()]
        short = torch.from_numpy(found[:, -1] < 0)  # Their lists held too few rows.
        return torch.from_numpy(found).index_put_((short,), self._by_torch(queries[short], count))


def cosines_with(rows: Tensor, others: Tensor, chosen: Tensor) -> Tensor:
    """Return the (rows, k) inner products of each row with its `chosen` rows of `others`."""
    found = rows.new_empty(chosen.shape, dtype=torch.float32)
    if not rows.is_cuda and (faiss := _faiss()):
        arrays = [tensor.contiguous().numpy() for tensor in (found, rows.float(), others.float(), chosen.long())]
        faiss.fvec_inner_products_by_idx(*map(faiss.swig_ptr, arrays), rows.shape[1], *chosen.shape)
        return found
    size = _CELLS[rows.device.type] // (chosen.shape[1] * rows.shape[1]) + 1
    for part, own, out in zip(rows.split(size), chosen.split(size), found.split(size), strict=True):
        out.copy_((F.embedding(own, others) @ part[:, :, None])[..., 0])
    return found


def search(queries: Tensor, rows: Tensor, count: int, ranks: Ranks = ALONE, exact: bool = True) -> Tensor:
    """Return the (queries, count) indices of the nearest `rows`. All ranks give the same, and each does its share."""
    index, own = Index(rows, exact), queries[ranks.share(len(queries))]
    parts, found = own.split(2**16 if index.approximate else max(1024, _BETWEEN_SIGNS // max(1, len(rows)))), []
    with progress("Finding neighbours", len(parts) * (len(parts) > 1)) as show:
        for part in parts:
            found.append(index.search(part, count))
            show(len(found), "")
    return ranks.gather(torch.cat(found), len(queries))


def nearest(rows: Tensor, count: int, ranks: Ranks = ALONE, exact: bool = True) -> Tensor:
    """Return the (rows, count) indices of each row's nearest others, or of all others if they are fewer."""
    found = search(rows, rows, min(count + 1, len(rows)), ranks, exact)
    own = found == torch.arange(len(rows), device=rows.device)[:, None]  # not always first: a copy ties with it
    return found.gather(1, own.to(torch.int8).argsort(dim=1, stable=True)[:, :-1])
