"""Decoded images as bytes on the device, by id."""

import threading
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ids import Ids
from ..shards import Shards
from ..sources.images import Frame
from .decoding import Decoders, Decoding

OVERSAMPLE = 10 / 7  # 320 pixels for views of 224, so that small crops keep their detail


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def as_floats(framed: NDArray[np.uint8], device: torch.device) -> Tensor:
    """From (n, side, side, 3) bytes to a network's input."""
    return upload(framed, device).permute(0, 3, 1, 2) / 255


def square_side(image_size: int, longest_stored: int) -> int:
    return min(longest_stored, round(image_size * OVERSAMPLE))


class Squares(NamedTuple):
    """Images stretched to one square, with their true shapes, so that crops can undo the stretch."""

    pixels: Tensor  # (n, 3, side, side), uint8
    aspects: NDArray[np.float64]  # width over height


class Fetched(NamedTuple):
    ids: Ids
    fresh: Ids  # the places in `ids` of those that are not resident
    decoding: Decoding  # of those


class Pixels:
    """`fetch` uses host cores only, so it can run ahead. Every call of `place` must be on one stream."""

    def __init__(self, shards: Shards, side: int, device: torch.device, workers: int) -> None:
        self._shards, self._side, self.device, self._decoders = shards, side, device, Decoders(workers, shards.name_of)
        count = len(shards.index)
        self._slots = np.full(count, -1, np.int32)  # where each image is to stay, if anywhere
        self._filled, self._aspects = np.zeros(count, bool), np.ones(count)
        self._resident: Tensor | None = None
        self._placing = threading.Lock()  # a sweep's thread runs beside the training's

    def keep(self, ids: Ids, budget: int) -> None:
        """From now on, as many of `ids` as fit in `budget` bytes stay on the device once decoded. The first win."""
        kept = ids[: budget // (3 * self._side**2)]
        with self._placing:
            if self._resident is None:
                self._slots[kept] = np.arange(len(kept))

    def framed(self, ids: Ids, frame: Frame) -> Decoding:
        return self._decoders.start(self._shards.read, ids, frame)

    def fetch(self, ids: Ids) -> Fetched:
        fresh = np.flatnonzero(~self._filled[ids])
        fresh = fresh[ids[fresh].argsort()]  # so that each worker reads from few shards
        return Fetched(ids, fresh, self._decoders.start(self._shards.read, ids[fresh], self._side))

    def _store(self, ids: Ids, pixels: Tensor) -> None:
        wanted = np.unique(ids, return_index=True)[1]
        wanted = wanted[(self._slots[ids[wanted]] >= 0) & ~self._filled[ids[wanted]]]
        if len(wanted):
            if self._resident is None:
                self._resident = pixels.new_empty(self._slots.max() + 1, *pixels.shape[1:])
            rows, slots = upload(np.stack([wanted, self._slots[ids[wanted]]]), self.device)
            self._resident.index_copy_(0, slots, pixels.index_select(0, rows))
            self._filled[ids[wanted]] = True

    def place(self, fetched: Fetched) -> Squares:
        ids, fresh, decoding = fetched
        decoded, self._aspects[ids[fresh]] = decoding.result()
        with self._placing:
            if self._resident is not None and len(fresh) < len(ids):
                pixels = self._resident.index_select(0, upload(self._slots[ids].clip(min=0), self.device))
            else:
                pixels = torch.empty(len(ids), *decoded.shape[1:], dtype=torch.uint8, device=self.device)
            if len(fresh):
                pixels.index_copy_(0, upload(fresh, self.device), new := upload(decoded, self.device))
                self._store(ids[fresh], new)
        return Squares(pixels.permute(0, 3, 1, 2), self._aspects[ids])
