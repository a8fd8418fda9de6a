"""Reading packed images by id."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ...errors import TaxoscopeError
from ...storage import SHARED, find_shared, parse_json
from ...urls import is_url
from . import manifest
from .manifest import Manifest, StoredFile

T = TypeVar("T")
_REMEDY = "Copy the shards again, or pack them again."


class _Damaged(TaxoscopeError):
    """Bytes do not match their checksum."""


class Store(Protocol):
    """Where the files of a folder of shards are."""

    location: str  # safe to print and to store

    def read(self, name: str) -> bytes: ...

    def open(self, file: StoredFile) -> BinaryIO: ...

    def drop_if_damaged(self, file: StoredFile) -> None:
        """Give up a damaged copy of the file, so that `open` makes another."""

    def check(self, files: list[StoredFile]) -> None:
        """Whatever can be checked before any shard is read."""


class Folder:
    def __init__(self, path: Path) -> None:
        if not (path / manifest.NAME).is_file():
            problem = f"has no {manifest.NAME}" if path.exists() else "does not exist"
            raise TaxoscopeError(f"{path} {problem}. Give the folder that `taxoscope pack SOURCE OUT` wrote.")
        self._path = path.resolve()
        self.location = str(self._path)

    def read(self, name: str) -> bytes:
        try:
            return (self._path / name).read_bytes()
        except FileNotFoundError:
            raise TaxoscopeError(f"{self._path / name} is missing. {_REMEDY}") from None

    def open(self, file: StoredFile) -> BinaryIO:
        path = self.path_of(file)
        if not path.is_file() or path.stat().st_size != file.size:
            raise TaxoscopeError(f"{path} is missing, or is not {file.size:,} bytes long. {_REMEDY}")
        return path.open("rb")

    def path_of(self, file: StoredFile) -> Path:
        return self._path / file.name

    def drop_if_damaged(self, file: StoredFile) -> None:
        """These are the originals."""

    def check(self, files: list[StoredFile]) -> None:
        for file in files:
            self.open(file).close()


class PooledFolder(Folder):
    def path_of(self, file: StoredFile) -> Path:
        own = super().path_of(file)
        if not (path := own if own.is_file() else find_shared(self._path, file.name)):
            raise TaxoscopeError(
                f"{self._path} lacks {file.name}. A run keeps the photos of all its rounds in its folder {SHARED}, so "
                "copy the whole run, hidden files included."
            )
        return path


class Shards:
    """A folder of shards, on disk or behind a URL. Every image read is checked against its digest."""

    def __init__(self, location: str) -> None:
        self._store: Store
        if is_url(location):
            from .remote import Remote

            self._store = Remote(location)
        else:
            self._store = Folder(Path(location))
        self.location = self._store.location
        name = f"{self.location}/{manifest.NAME}"
        try:
            self.manifest = Manifest(**parse_json(self._store.read(manifest.NAME), name, manifest.POOLED))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise TaxoscopeError(f"{name} is damaged at {place!r}. {_REMEDY}") from None
        if self.manifest.format == manifest.POOLED and isinstance(self._store, Folder):
            self._store = PooledFolder(Path(location))
        stored = self._store.read(self.manifest.index.name)
        if hashlib.sha256(stored).hexdigest() != self.manifest.index.sha256:
            raise TaxoscopeError(f"{self.location}/{self.manifest.index.name} is damaged. {_REMEDY}")
        self.index: np.ndarray = np.load(io.BytesIO(stored), allow_pickle=False)
        if (
            len(self.index) != self.manifest.counts.get("train", 0) + self.manifest.counts.get("test", 0)
            or self.index["label"].max() >= len(self.manifest.classes)
            or self.index["shard"].max() >= len(self.manifest.shards)
        ):
            raise TaxoscopeError(f"{name} does not agree with its index. {_REMEDY}")
        self._store.check(self.manifest.shards)

    def place_of(self, file: StoredFile) -> str:
        return str(self._store.path_of(file)) if isinstance(self._store, Folder) else f"{self.location}/{file.name}"

    def _mending(self, stored: StoredFile, read: Callable[[StoredFile], T]) -> T:
        try:
            return read(stored)
        except _Damaged:
            self._store.drop_if_damaged(stored)
        return read(stored)

    def _open_sound(self, stored: StoredFile) -> BinaryIO:
        file = self._store.open(stored)
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:  # type: ignore[call-overload]
            file.close()
            raise _Damaged(f"{self.place_of(stored)} is damaged: its checksum is wrong. {_REMEDY}")
        file.seek(0)
        return file

    def verify(self, most_bytes: float = float("inf")) -> None:
        """Check every byte of local shards, if they are few enough. Remote ones are checked as they arrive."""
        if isinstance(self._store, Folder) and sum(shard.size for shard in self.manifest.shards) <= most_bytes:
            for shard in self.manifest.shards:
                self._open_sound(shard).close()

    def paths(self) -> Iterator[str]:
        """Where each image came from, in the order of the ids."""
        with self._mending(self.manifest.paths, self._open_sound) as file:
            yield from map(json.loads, file)

    def _images(self, ids: NDArray[np.int64], shard: StoredFile) -> list[bytes]:
        images = []
        with self._store.open(shard) as file:
            for number, (_, offset, size, _, digest) in zip(ids, self.index[ids].tolist(), strict=True):
                images.append(os.pread(file.fileno(), size, offset))
                if manifest.digest(images[-1]) != digest:
                    raise _Damaged(
                        f"{self.place_of(shard)} is damaged: image {number}, at byte {offset:,}, "
                        f"does not match its checksum. {_REMEDY}"
                    )
        return images

    def read(self, ids: NDArray[np.int64]) -> list[bytes]:
        """The encoded images, opening each shard once. Several threads may read at a time."""
        shards = self.index["shard"][ids]
        images = [b""] * len(ids)
        for number in np.unique(shards):
            places = np.flatnonzero(shards == number)
            found = self._mending(self.manifest.shards[number], partial(self._images, np.asarray(ids)[places]))
            for place, image in zip(places, found, strict=True):
                images[place] = image
        return images
