"""Batches as a function of the step, so that resuming needs the step's number and nothing else."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .augment.views import View, Views
from .chance import Dice
from .pixels import Decoded, Pixels, Squares, upload
from .plan import Plan, share
from .prefetch import ahead, beside
from .shards import Shards
from .split import Ids, Pools

_SCAN_PIXELS = {"cpu": 2**16, "cuda": 2**23}  # of one view of one chunk: a CPU is fastest within its cache


class Stream(NamedTuple):
    """What a method asks of a pool at every step."""

    size: int  # rows of the global batch
    views: tuple[View, ...]
    lookahead: int = 0  # positions loaded past the rank's own; the last rank's wrap round to the first


class Rows(NamedTuple):
    """One rank's part of a stream: `len(own)` rows, then the lookahead."""

    own: range  # within the global batch
    total: int
    ids: Tensor
    labels: Tensor  # UNLABELLED where training may not know
    views: Tensor  # (views, rows, 3, side, side), from 0 to 1


Pool = Literal["labelled", "unlabelled"]


class Batch(NamedTuple):
    step: int  # counted from 0
    rows: dict[Pool, Rows]


@dataclass
class Loader:
    shards: Shards
    pools: Pools
    views: Views
    side: int  # of the decoded squares that views are cut from
    seed: int
    device: torch.device
    rank: int
    ranks: int
    workers: int

    def _positions(self, stream: Stream, step: int) -> NDArray[np.int64]:
        own = share(stream.size, self.rank, self.ranks)
        return step * stream.size + np.arange(own.start, own.stop + stream.lookahead) % stream.size

    def _draw(self, squares: Squares, views: tuple[View, ...], positions: Ids, purpose: str) -> Tensor:
        dice = [Dice.at(positions, self.seed, purpose, view) for view in range(len(views))]
        return self.views.draw(squares, views, dice)

    def batches(self, streams: Mapping[Pool, Stream], steps: range) -> Generator[Batch, None, None]:
        device = self.device
        pixels = Pixels(self.shards, self.side, device, self.workers, keep=True)
        plans = {}
        for pool in streams:
            ids = getattr(self.pools, pool)
            plans[pool] = Plan(ids, self.shards.index["shard"][ids], self.seed, pool)

        def decode(step: int) -> tuple[int, dict[Pool, Decoded]]:
            ids = {pool: plans[pool].at(self._positions(stream, step)) for pool, stream in streams.items()}
            return step, {pool: pixels.decode(ids[pool]) for pool in streams}

        def finish(decoded: tuple[int, dict[Pool, Decoded]]) -> Batch:
            step, parts = decoded
            rows = {
                pool: Rows(
                    share(stream.size, self.rank, self.ranks),
                    stream.size,
                    upload(parts[pool].ids, device),
                    upload(self.pools.labels[parts[pool].ids], device),
                    self._draw(pixels.place(parts[pool]), stream.views, self._positions(stream, step), pool),
                )
                for pool, stream in streams.items()
            }
            return Batch(step, rows)

        def tensors(batch: Batch) -> list[Tensor]:
            return [tensor for rows in batch.rows.values() for tensor in (rows.ids, rows.labels, rows.views)]

        return beside(finish, ahead(decode, steps, depth=3), tensors, device)

    def scan(self, ids: Ids, views: tuple[View, ...], purpose: str) -> Iterator[tuple[Ids, Tensor]]:
        """Chunks of this rank's share of `ids`, with their views. Over all ranks, each id comes once."""
        mine = share(len(ids), self.rank, self.ranks)
        device = self.device
        size = max(8, min(1024, _SCAN_PIXELS[device.type] // self.views.size**2))
        chunks = (ids[start : min(start + size, mine.stop)] for start in mine[::size])
        pixels = Pixels(self.shards, self.side, device, self.workers, keep=False)

        def finish(decoded: Decoded) -> tuple[Ids, Tensor]:
            return decoded.ids, self._draw(pixels.place(decoded), views, decoded.ids, purpose)

        return beside(finish, ahead(pixels.decode, chunks, depth=2), lambda chunk: [chunk[1]], device)
