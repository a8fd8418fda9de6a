"""Writing shards, one to a worker process at a time."""

import json
import os
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...processes import cores
from ..ids import UNLABELLED, Ids
from ..sources.images import Unreadable, bare_copy, standardise
from ..sources.source import Source
from .buckets import Buckets
from .listing import Listed
from .manifest import INDEX, StoredFile, digest
from .receipts import Receipts
from .workers import Advance, Team, in_parallel

_SPARE = 16  # at most one bucket in this many lies beside the shard that it is becoming


class Written(NamedTuple):
    files: list[StoredFile]
    rows: np.ndarray  # of the index
    sides: list[int]  # each row's longer one
    unreadable: dict[int, str]  # by the image's number in the source


class Work(NamedTuple):
    """What `pack` adds: a folder in which finished work survives a kill, and the files that it must read through."""

    folder: Path
    streamed: Sequence[Listed] = ()


class _Writer(NamedTuple):
    source: Source
    shards: list[tuple[Path, Ids]]
    classes: list[str]
    max_side: int | None
    receipts: Receipts | None
    buckets: Buckets | None
    bare: bool

    def _stored(self, image: int) -> tuple[bytes, str, int]:
        if self.buckets and self.buckets.digest_of(image) is not None:
            return self.buckets.take(image)
        return (bare_copy if self.bare else standardise)(
            self.source.item(image).read, self.max_side, self.source.levels
        )

    def _write(self, number: int, advance: Advance) -> list[Any]:
        """Return the fields of `Written` as JSON holds them."""
        from webdataset import TarWriter  # It imports torch, which the commands that only read a run do without.

        (path, images), rows, sides, unreadable = self.shards[number], [], [], []
        with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
            for place, image in enumerate(images.tolist()):
                advance(1)
                try:
                    content, suffix, side = self._stored(image)
                except Unreadable as error:
                    unreadable.append((image, str(error)))
                    continue
                key, label = f"{path.stem}-{place:04d}", int(self.source.labels[image])
                offset = writer.tarstream.offset + tarfile.BLOCKSIZE  # the image follows its one header block
                writer.write({"__key__": key, suffix: content})
                name = None if label == UNLABELLED else self.classes[label]
                notes = json.dumps({"path": self.source.item(image).path, "label": name})
                writer.write({"__key__": key, "cls": str(label).encode(), "json": notes.encode()})
                rows.append((number, offset, len(content), label, digest(content)))
                sides.append(side)
        return [StoredFile.of(path).model_dump(), rows, sides, unreadable]

    def _state(self, image: int) -> object:
        """Describe an image, so that the description changes whenever its part of a shard would."""
        item, label = self.source.item(image), int(self.source.labels[image])
        if (state := self.buckets and self.buckets.digest_of(image)) is None:
            with suppress(OSError):
                status = os.stat(item.file)
                state = hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return image, item, state, label, label != UNLABELLED and self.classes[label]

    def _resume(self, receipts: Receipts, number: int, advance: Advance) -> list[Any]:
        path, images = self.shards[number]
        work = path.name, number, self.max_side, dict(self.source.levels), list(map(self._state, images.tolist()))
        if (outcome := receipts.find(work)) and path.exists() and StoredFile.of(path).model_dump() == outcome[0]:
            advance(len(images))
        else:
            receipts.give(work, outcome := self._write(number, advance))
        if self.buckets:
            self.buckets.remove(number)
        return list(outcome)

    def write(self, number: int, advance: Advance) -> Written:
        outcome = self._resume(self.receipts, number, advance) if self.receipts else self._write(number, advance)
        file, rows, sides, unreadable = outcome
        return Written([StoredFile(**file)], np.array(list(map(tuple, rows)), INDEX), sides, dict(unreadable))


def cut_up(images: Ids) -> list[Ids]:
    """Into shards of 100 to 1,000."""
    size = min(1000, max(100, -(-len(images) // 16)))
    return [images[start : start + size] for start in range(0, len(images), size)]


def write_shards(
    source: Source,
    shards: Mapping[Path, Ids],
    classes: list[str],
    max_side: int | None,
    work: Work | None = None,
    bare: bool = False,
) -> Written:
    """With `bare`, no image keeps its metadata."""
    source.item(0)  # writes out what is buffered, or every worker would
    buckets, team = None, Team()
    if work and work.streamed:
        (buckets := Buckets(work.folder, list(work.streamed), shards, max_side, source.levels)).fill()
        team = Team(workers=max(1, min(cores(), len(shards) // _SPARE)))
    receipts = Receipts(work.folder / "receipts") if work else None
    writer = _Writer(source, list(shards.items()), classes, max_side, receipts, buckets, bare)
    names, total = [path.name for path in shards], sum(map(len, shards.values()))
    parts = in_parallel("Packing", names, writer.write, total, team).values()
    return Written(
        [part.files[0] for part in parts],
        np.concatenate([part.rows for part in parts]),
        [side for part in parts for side in part.sides],
        {image: reason for part in parts for image, reason in part.unreadable.items()},
    )
