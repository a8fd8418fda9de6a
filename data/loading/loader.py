"""Batches as a function of the step, so that resuming needs the step's number and nothing else."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...console import progress
from ...errors import TaxoscopeError
from ..ids import Ids
from ..randomness import SampleRng
from ..shards import Shards
from ..split import Pools
from .augment.crops import Crops
from .augment.views import View, Views
from .order import SampleOrder, share
from .pixels import Pixels, as_floats, upload
from .prefetch import ahead, beside

_SCAN_PIXELS = {"cpu": 2**16, "cuda": 2**23}  # of one view of one chunk: a CPU is fastest within its cache


class Stream(NamedTuple):
    """What a method asks of a pool at every step."""

    size: int  # rows of the global batch
    views: tuple[View, ...]
    lookahead: int = 0  # positions loaded past the rank's own; the last rank's wrap round to the first
    crops: tuple[Crops, ...] = ()  # views of other sizes


class Rows(NamedTuple):
    """One rank's part of a stream: `len(own)` rows, then the lookahead."""

    own: range  # within the global batch
    total: int
    ids: Tensor
    labels: Tensor  # UNLABELLED where training may not know
    views: Tensor  # (views, rows, 3, side, side) from 0 to 1, or what a cache holds for each view
    crops: tuple[Tensor, ...] = ()  # for each of the stream's `Crops`, (count, rows, 3, side, side) from 0 to 1


Pool = Literal["labelled", "unlabelled"]


class Batch(NamedTuple):
    step: int  # counted from 0
    rows: dict[Pool, Rows]


class Supply(Protocol):
    """Makes a method's inputs. `fetch` uses host cores only and runs ahead; `draw` follows in the same order."""

    def fetch(self, ids: Ids, views: tuple[View, ...], rngs: list[SampleRng]) -> Any: ...

    def draw(self, fetched: Any) -> Tensor: ...


class Cache(Supply, Protocol):
    name: str  # the same whenever its entries are

    def blank(self) -> Tensor: ...


@dataclass
class Images:
    """The usual supply: decoded images, augmented on the device. A centre view, if any, comes first."""

    pixels: Pixels
    views: Views

    def fetch(
        self,
        ids: Ids,
        views: tuple[View, ...],
        rngs: list[SampleRng],
        crops: Sequence[tuple[Crops, list[SampleRng]]] = (),
    ) -> Any:
        first = int(views[0] == "centre")
        framed = self.pixels.framed(ids, self.views.frame) if first else None
        return framed, self.pixels.fetch(ids) if views[first:] or crops else None, views[first:], rngs[first:], crops

    def draw(self, fetched: Any) -> Tensor:
        return self.draw_with_crops(fetched)[0]

    def draw_with_crops(self, fetched: Any) -> list[Tensor]:
        """The views, and then each size of crops. An image is decoded once for them all."""
        framed, decoded, views, rngs, crops = fetched
        full = [] if framed is None else [as_floats(framed.result()[0], self.pixels.device)[None]]
        if decoded is None:
            return full
        squares = self.pixels.place(decoded)
        if views:
            full.append(self.views.draw(squares, views, rngs))
        others = [kind.drawn_by(self.views).draw(squares, ("weak",) * kind.count, own) for kind, own in crops]
        return [full[0] if len(full) == 1 else torch.cat(full), *others]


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
    cached: Cache | None = None  # takes the place of the images

    @cached_property
    def _pixels(self) -> Pixels:
        return Pixels(self.shards, self.side, self.device, self.workers)

    def images(self) -> Images:
        return Images(self._pixels, self.views)

    def blank(self) -> Tensor:
        """A batch of one input, for finding the shapes of a model's outputs."""
        return self.cached.blank() if self.cached else torch.zeros(1, 3, *[self.views.size] * 2, device=self.device)

    def keep_decoded(self, budget: int) -> None:
        """Let training images stay on the device, up to `budget` bytes. The labelled ones come round most often."""
        if not self.cached:
            self._pixels.keep(np.concatenate([self.pools.labelled, self.pools.unlabelled]), budget)

    def _rngs(self, views: int, positions: Ids, purpose: str) -> list[SampleRng]:
        return [SampleRng.at(positions, self.seed, purpose, view) for view in range(views)]

    def _check(self, pool: Pool, stream: Stream) -> None:
        if not stream.views:
            raise TaxoscopeError(f"The {pool} stream has no views. Give it at least one, such as ('weak',).")
        if not (isinstance(stream.crops, tuple | list) and all(isinstance(kind, Crops) for kind in stream.crops)):
            raise TaxoscopeError(f"The {pool} stream's crops must be a tuple of Crops, such as (Crops(4, 96),).")
        if stream.crops and self.cached:
            raise TaxoscopeError(
                f"The {pool} stream asks for crops, and a cache holds views of one size only. "
                "Let the method's cached_views() return 0, or leave the crops out."
            )

    def batches(self, streams: Mapping[Pool, Stream], steps: range) -> Generator[Batch, None, None]:
        supply, orders = self.cached or self.images(), {}
        for pool, stream in streams.items():
            self._check(pool, stream)
            ids = getattr(self.pools, pool)
            orders[pool] = SampleOrder(ids, self.shards.neighbourhoods(ids), self.seed, pool)
        own = {pool: share(stream.size, self.rank, self.ranks) for pool, stream in streams.items()}

        def fetch(step: int) -> tuple[int, dict[Pool, tuple[Ids, Any]]]:
            parts = {}
            for pool, (size, views, lookahead, crops) in streams.items():
                positions = step * size + np.arange(own[pool].start, own[pool].stop + lookahead) % size
                ids, rngs = orders[pool].at(positions), self._rngs(len(views), positions, pool)
                more = [(kind, self._rngs(kind.count, positions, f"{pool} crops {n}")) for n, kind in enumerate(crops)]
                inputs = self.images().fetch(ids, views, rngs, more) if crops else supply.fetch(ids, views, rngs)
                parts[pool] = ids, inputs
            return step, parts

        def finish(fetched: tuple[int, dict[Pool, tuple[Ids, Any]]]) -> Batch:
            step, parts = fetched
            rows = {}
            for pool, (ids, inputs) in parts.items():
                on_device = upload(np.stack([ids, self.pools.labels[ids]]), self.device)
                views, *crops = self.images().draw_with_crops(inputs) if streams[pool].crops else [supply.draw(inputs)]
                rows[pool] = Rows(own[pool], streams[pool].size, on_device[0], on_device[1], views, tuple(crops))
            return Batch(step, rows)

        def tensors(batch: Batch) -> list[Tensor]:
            return [part for rows in batch.rows.values() for part in (rows.ids, rows.labels, rows.views, *rows.crops)]

        return beside(finish, ahead(fetch, steps, depth=3), tensors, self.device)

    @property
    def chunk_size(self) -> int:
        return max(16, min(1024, _SCAN_PIXELS[self.device.type] // self.views.size**2))

    def scan(
        self, ids: Ids, views: tuple[View, ...], purpose: str, size: int | None = None
    ) -> Iterator[tuple[Ids, Tensor]]:
        """Chunks of this rank's share of `ids`, with their views. Over all ranks, each id comes once.

        `purpose` seeds the views, and names the progress bar.
        """
        mine, size = share(len(ids), self.rank, self.ranks), size or self.chunk_size
        chunks = (ids[start : min(start + size, mine.stop)] for start in mine[::size])
        supply = self.cached or self.images()

        def fetch(chunk: Ids) -> tuple[Ids, Any]:
            return chunk, supply.fetch(chunk, views, self._rngs(len(views), chunk, purpose))

        def finish(fetched: tuple[Ids, Any]) -> tuple[Ids, Tensor]:
            return fetched[0], supply.draw(fetched[1])

        with progress(purpose, len(ids)) as show:
            for done, chunk in enumerate(beside(finish, ahead(fetch, chunks, 2), lambda c: [c[1]], self.device), 1):
                yield chunk
                show(min(len(ids), done * size * self.ranks), "")
