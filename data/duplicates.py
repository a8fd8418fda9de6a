"""Which images are copies of one another: the same bytes, saved again, or resized.

Two images are copies if their thumbnails differ nowhere by more than their compression and their sizes explain. The
largest difference decides, not the mean, so a small animal tells two frames of one scene apart. A copy also keeps its
proportions. Two JPEGs of one size and one compression are more often a camera's two frames than a photo and its copy,
so they must be all but equal.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

_CELLS, _COLOUR_CELLS, _BLOCKS = 30, 8, 10
_NEIGHBOURS, _COMPARED = 16, 3  # the counted images fetched for an image, and the nearest of them that are compared
_FEW, _CHUNK = 32, 1024
_EDGE_SLACK = np.float32(0.12), np.float32(0.02)  # of the contrast around a cell: between sizes, and at one size
_SAME_EXPOSURE = (
    0.5  # the root mean square, in levels of 255, by which saving a JPEG again in the same way changes cells
)
SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # of the next two and the shrunk pixels
        ("size", "<u4", 2),  # width and height
        ("step", "<f4"),  # JPEG's quantisation of low frequencies; 0 for PNG
        ("luma", "u1", (_CELLS, _CELLS)),
        ("chroma", "u1", (2, _COLOUR_CELLS, _COLOUR_CELLS)),
    ]
)


def sign(small: Image.Image, size: tuple[int, int], tables: Mapping[int, Sequence[int]] | None) -> tuple[object, ...]:
    """The fields of `SIGNATURE`, from an RGB image that was shrunk from `size`, and its file's quantisation tables."""
    step = sum(tables[min(tables)][place] for place in (0, 1, 8, 9)) / 4 if tables else 0
    digest = hashlib.blake2b(repr((size, step)).encode() + small.tobytes(), digest_size=8).digest()
    thumbnail = small.resize((_CELLS, _CELLS), Image.Resampling.BILINEAR).convert("YCbCr")
    chroma = np.asarray(thumbnail.resize((_COLOUR_CELLS, _COLOUR_CELLS), Image.Resampling.BILINEAR))[..., 1:]
    return int.from_bytes(digest), size, step, np.asarray(thumbnail)[..., 0], chroma.transpose(2, 0, 1)


@cache
def _smoothers() -> Floats:
    """At index n, the matrix that blurs a thumbnail's columns by one pixel in n."""
    apart = np.subtract.outer(np.arange(_CELLS), np.arange(_CELLS)) / _CELLS
    weights = np.exp(-0.5 * (apart * np.arange(4 * _CELLS + 1)[:, None, None]).clip(-8, 8) ** 2)
    smoothers: Floats = (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)
    return smoothers


def _contrast(luma: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The range of each cell and its eight neighbours."""
    high = low = np.pad(luma, [(0, 0), (1, 1), (1, 1)], "edge")
    for _ in range(2):
        high = np.maximum(np.maximum(high[:, 2:], high[:, 1:-1]), high[:, :-2]).transpose(0, 2, 1)
        low = np.minimum(np.minimum(low[:, 2:], low[:, 1:-1]), low[:, :-2]).transpose(0, 2, 1)
    return high - low


def _mean_slack(slack: Floats) -> Floats:
    """For the root mean square of all cells' differences."""
    return 0.7 + 0.27 * slack


class _Search:
    """Over distinct images, which are numbered in order of preference."""

    def __init__(self, signatures: np.ndarray, rows: Rows) -> None:
        self._signatures, self._rows, self._sizes = signatures, rows, signatures["size"][rows]
        self._steps = signatures["step"][rows]
        self._blocks = np.empty((len(rows), _BLOCKS**2), np.float32)
        self._keys, self._ranges = np.empty((len(rows), 18), np.float32), np.empty(len(rows), np.float32)
        pool = np.eye(_BLOCKS, dtype=np.float32).repeat(_CELLS // _BLOCKS, axis=1) * (_BLOCKS / _CELLS)
        waves = np.cos(np.outer(np.arange(4), np.arange(_BLOCKS) + 0.5) * np.pi / _BLOCKS)
        waves /= np.linalg.norm(waves, axis=1, keepdims=True) * _BLOCKS**0.5  # so distances are root mean squares
        for start in range(0, len(rows), _CHUNK):
            some = signatures[rows[part := slice(start, start + _CHUNK)]]
            self._blocks[part] = (pool @ some["luma"].astype(np.float32) @ pool.T).reshape(len(some), -1)
            self._keys[part, :16] = self._blocks[part] @ np.kron(waves, waves).T.astype(np.float32)
            self._keys[part, 16:] = some["chroma"].mean(axis=(2, 3)) / 2
            self._ranges[part] = np.ptp(some["luma"], axis=(1, 2))
        # What compression can do to a cell, in levels of 255. The fewer pixels a cell has, the less averages out.
        self._slack = np.minimum(2.5 + 600 / np.sqrt(self._sizes.prod(axis=1), dtype=np.float32), 18)
        self._radius = float(_mean_slack(self._slack).max())
        self.counted = np.arange(len(rows))

    def _are_copies(self, first: Rows, second: Rows) -> NDArray[np.bool_]:
        resized = (self._sizes[first] != self._sizes[second]).any(axis=1)
        one_source = ~resized & (self._steps[first] == self._steps[second])  # as two frames of a camera would be
        ranges = np.maximum(self._ranges[first], self._ranges[second])
        slack = np.maximum(self._slack[first], self._slack[second]) * np.where(one_source, np.float32(0.75), 1)
        slack = np.minimum(slack, np.maximum(ranges / 4, 2.5))  # faint images differ faintly
        edges = np.where(resized, *_EDGE_SLACK)
        coarse_gaps = np.abs(self._blocks[first] - self._blocks[second]).max(axis=1)
        wide, high = self._sizes[[first, second]].astype(np.int64).transpose(2, 0, 1)
        in_proportion = np.abs(wide[0] * high[1] - wide[1] * high[0]) <= np.maximum(*(wide + high))  # to within a pixel
        copies: NDArray[np.bool_] = in_proportion & (coarse_gaps <= slack + edges * ranges)
        if not len(likely := np.flatnonzero(copies)):
            return copies
        ours, theirs = (self._signatures[self._rows[images[likely]]] for images in (first, second))
        slack, edges = slack[likely], edges[likely, None, None]
        pixels = np.minimum(ours["size"], theirs["size"]) * np.where(resized[likely, None], 1, 1.4)
        across, down = _smoothers()[pixels.astype(int).clip(max=4 * _CELLS).T]
        differences = ours["luma"].astype(np.float32) - theirs["luma"]
        gaps = np.abs(down @ differences @ across.transpose(0, 2, 1))
        allowed = _SAME_EXPOSURE + 0.1 * ours["luma"].std(axis=(1, 2))  # Two specks on white differ little, too.
        other_frame = one_source[likely] & (ours["step"] > 0) & ((differences**2).mean(axis=(1, 2)) > _SAME_EXPOSURE**2)
        copies[likely] = (
            ~other_frame
            & ((gaps - edges * _contrast(np.maximum(ours["luma"], theirs["luma"]))).max(axis=(1, 2)) <= slack)
            & ((gaps**2).mean(axis=(1, 2)) <= np.minimum(_mean_slack(slack), allowed) ** 2)
            & (np.abs(ours["chroma"].astype(np.int16) - theirs["chroma"]).max(axis=(1, 2, 3)) <= slack)
        )
        return copies

    def _join_to(self, counted: Rows, images: Rows) -> None:
        from scipy.spatial import KDTree

        tree = KDTree(self._keys[counted])
        for start in range(0, len(images), _CHUNK):
            some = images[start : start + _CHUNK]
            near = tree.query(self._keys[some], _NEIGHBOURS, eps=1, distance_upper_bound=2 * self._radius)[1]
            found, near = near < len(counted), counted[near.clip(max=len(counted) - 1)]
            gaps = self._blocks[near] - self._blocks[some, None]
            for places in np.where(found, np.vecdot(gaps, gaps), np.inf).argsort(kind="stable").T[:_COMPARED]:
                open_ = np.flatnonzero(found[np.arange(len(some)), places] & (self.counted[some] == some))
                originals = near[open_, places[open_]]
                copies = self._are_copies(originals, some[open_])
                self.counted[some[open_[copies]]] = originals[copies]

    def settle(self, images: Rows) -> None:
        """An image is joined only to a counted one that it matches itself, so nothing chains."""
        if len(images) <= _FEW:
            first, second = (images[places] for places in np.triu_indices(len(images), 1))
            copies = self._are_copies(first, second)
            for original, copy in zip(first[copies], second[copies], strict=True):
                if self.counted[original] == original and self.counted[copy] == copy:
                    self.counted[copy] = original
            return
        better, worse = np.array_split(images, 2)
        self.settle(better)
        self._join_to(better[self.counted[better] == better], worse)
        self.settle(worse[self.counted[worse] == worse])

    def not_alone(self) -> Rows:
        """Most images are so far from all others that one look-up settles them."""
        from scipy.spatial import KDTree

        tree, alone = KDTree(self._keys), np.ones(len(self._keys), bool)
        for eps in (1000, 1):  # in a crowd any neighbour will do, and the nearest is slow to find
            distances = tree.query(self._keys[alone], [2], eps=eps, distance_upper_bound=2 * self._radius)[0]
            alone[alone] = np.isinf(distances[:, 0])
        return np.flatnonzero(~alone)


def counted_copies(signatures: np.ndarray, ranks: ArrayLike) -> Rows:
    """For each image, the row of its copy that is counted, or -1 if it is counted itself.

    Of a set of copies, that of the lowest rank is counted. With distinct `ranks`, the rows' order does not matter.
    """
    if not len(signatures):
        return np.empty(0, np.int64)
    order = np.lexsort((signatures["digest"], np.asarray(ranks)))
    _, firsts, kinds = np.unique(signatures["digest"][order], return_index=True, return_inverse=True)
    distinct = np.sort(firsts)
    search = _Search(signatures, order[distinct])
    search.settle(search.not_alone())
    counted = np.empty_like(order)
    counted[order] = order[distinct[search.counted[distinct.searchsorted(firsts[kinds])]]]
    return np.where(counted == np.arange(len(counted)), -1, counted)
