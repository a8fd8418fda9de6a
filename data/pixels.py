"""Decoded images as bytes on the device, by id."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .images import Frame, to_square
from .shards import Shards

RESIDENT_BYTES = 2**30  # a data set this small is decoded once and stays on the device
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


class Decoded(NamedTuple):
    ids: NDArray[np.int64]
    fresh: NDArray[np.int64]  # those of `ids` that had to be decoded
    pixels: NDArray[np.uint8]  # of `fresh`


class Pixels:
    """`decode` uses host cores only, so it can run ahead. Its results go to `place` in the same order."""

    def __init__(self, shards: Shards, side: int, device: torch.device, workers: int, keep: bool) -> None:
        self._shards, self._side, self.device, self._workers = shards, side, device, workers
        self._pool = ThreadPoolExecutor(workers, "decode")  # Pillow releases the interpreter lock
        count = len(shards.index)
        self._aspects, self._seen = np.ones(count), np.zeros(count, bool)
        self._resident: Tensor | None = None
        if keep and count * 3 * side**2 <= RESIDENT_BYTES:
            self._resident = torch.empty(count, side, side, 3, dtype=torch.uint8, device=device)

    def decode(self, ids: NDArray[np.int64]) -> Decoded:
        fresh = ids if self._resident is None else np.unique(ids[~self._seen[ids]])
        pixels = np.empty((len(fresh), self._side, self._side, 3), np.uint8)

        def fill(places: NDArray[np.int64]) -> None:
            for place, stored in zip(places, self._shards.read(fresh[places]), strict=True):
                pixels[place], self._aspects[fresh[place]] = to_square(stored, self._side)

        if len(fresh):
            list(self._pool.map(fill, np.array_split(fresh.argsort(), min(self._workers, len(fresh)))))
            self._seen[fresh] = True
        return Decoded(ids, fresh, pixels)

    def framed(self, ids: NDArray[np.int64], frame: Frame) -> NDArray[np.uint8]:
        return np.stack(list(self._pool.map(frame.cut, self._shards.read(ids))))

    def place(self, decoded: Decoded) -> Squares:
        if self._resident is None:
            pixels = upload(decoded.pixels, self.device)
        else:
            if len(decoded.fresh):
                self._resident[upload(decoded.fresh, self.device)] = upload(decoded.pixels, self.device)
            pixels = self._resident[upload(decoded.ids, self.device)]
        return Squares(pixels.permute(0, 3, 1, 2), self._aspects[decoded.ids])
