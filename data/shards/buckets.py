"""Dealing out images that can only be read in their file's order: from Parquet, a compressed tar or a URL.

A shard mixes images from all files. So each file is read once, and each image is appended to the bucket of the shard
that it is meant for. A bucket is removed once it has become that shard, so the two together need the room of one.
"""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...errors import Failed, TaxoscopeError
from ..ids import Ids
from ..sources.depth import Levels
from ..sources.images import Unreadable, standardise
from .listing import Listed, name_for
from .manifest import digest
from .receipts import Receipts
from .workers import Advance, in_parallel

_PLACES = np.dtype([("offset", "<u8"), ("size", "<u4"), ("digest", "<u8"), ("side", "<u4"), ("png", "?")])


class Buckets:
    """The standardised images of `streamed` files, in the folder `buckets` of `work`."""

    def __init__(
        self, work: Path, streamed: list[Listed], shards: Mapping[Path, Ids], max_side: int | None, levels: Levels
    ) -> None:
        self._streamed, self._max_side, self._levels = streamed, max_side, levels
        count = max(*(int(images.max()) + 1 for images in shards.values()), streamed[-1].first + len(streamed[-1].rows))
        self._shard_of, self._places = np.full(count, -1), np.zeros(count, _PLACES)
        for number, images in enumerate(shards.values()):
            self._shard_of[images] = number
        self.unreadable: dict[int, str] = {}
        plan = ascii([(name_for(part.archive, max_side), part.first, part.fingerprint) for part in streamed])
        self._folder = work / "buckets" / hashlib.sha256(plan.encode() + self._shard_of.tobytes()).hexdigest()
        for other in work.glob("buckets/*"):
            if other != self._folder:
                shutil.rmtree(other)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._receipts = Receipts(self._folder / "receipts")

    def _bucket(self, image: int) -> Path:
        return self._folder / f"{self._shard_of[image]}.bucket"

    def _wanted(self, part: Listed) -> Ids:
        return part.first + np.flatnonzero(self._shard_of[part.first : part.first + len(part.rows)] >= 0)

    def _append(self, image: int, content: bytes) -> int:
        """Return the offset. The kernel gives each appending write a place of its own, whoever else is writing."""
        with self._bucket(image).open("ab", buffering=0) as bucket:
            while bucket.write(content) < len(content):  # the disk is full, as the next write will say
                pass
            return os.lseek(bucket.fileno(), 0, os.SEEK_CUR) - len(content)

    def _deal(self, task: int, advance: Advance) -> None:
        part, waiting, places, unreadable = self._streamed[task], defaultdict[int, list[int]](list), [], []
        if self._receipts.find(task):
            return advance(len(self._wanted(part)))
        for image in self._wanted(part).tolist():
            waiting[int(part.rows["offset"][image - part.first])].append(image)
        for offset, raw in part.archive.contents() if waiting else ():
            for image in waiting.pop(offset, ()):
                try:
                    content, suffix, side = standardise(raw.__bytes__, self._max_side, self._levels)
                    places.append((image, self._append(image, content), len(content), digest(content), side, suffix))
                except Unreadable as error:
                    unreadable.append((image, str(error)))
                advance(1)
        if waiting:
            raise TaxoscopeError(f"{part.archive.location} changed while it was read. Run the same command again.")
        self._receipts.give(task, [places, unreadable])

    def fill(self) -> None:
        names, total = (
            [part.archive.location for part in self._streamed],
            sum(map(len, map(self._wanted, self._streamed))),
        )
        in_parallel("Reading", names, self._deal, total)
        for task in range(len(names)):
            places, unreadable = self._receipts.find(task)
            rows = [(*place, suffix == "png") for _, *place, suffix in places]
            self._places[[place[0] for place in places]] = np.array(rows, _PLACES)
            self.unreadable |= dict(unreadable)

    def digest_of(self, image: int) -> int | None:
        """Return None for an image that is not here, since its file is read directly."""
        held = image < len(self._places) and self._places["size"][image]
        return int(self._places["digest"][image]) if held else 0 if image in self.unreadable else None

    def take(self, image: int) -> tuple[bytes, str, int]:
        """Return what `standardise` did, or raise what it raised."""
        if image in self.unreadable:
            raise Unreadable(self.unreadable[image])
        offset, size, expected, side, png = self._places[image].item()
        with self._bucket(image).open("a+b") as bucket:
            content = os.pread(bucket.fileno(), size, offset)
        if digest(content) != expected:
            shutil.rmtree(self._folder / "receipts", ignore_errors=True)
            raise Failed(f"{self._bucket(image)} was damaged while `pack` was stopped. The same command mends it.")
        return content, "png" if png else "jpg", side

    def remove(self, shard: int) -> None:
        (self._folder / f"{shard}.bucket").unlink(missing_ok=True)
