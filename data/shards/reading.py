"""Reading packed images by id."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ...errors import TaxoscopeError
from ...storage import SHARED, find_shared, parse_json
from ...urls import is_url
from ..sources.images import Unreadable, standardise, undecodable
from ..sources.patterns import absolute, find_archives
from . import manifest
from .in_place import Tars, addresses_of
from .manifest import InPlaceManifest, Manifest, StoredFile

T = TypeVar("T")
_CHECKED = 256  # images at a time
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
            raise TaxoscopeError(f"{path} {problem}. Give the folder that `taxoscope pack SOURCE OUT` wrote, or tars.")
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


def read_manifest(content: bytes, folder: str) -> Manifest:
    fields = parse_json(content, name := f"{folder}/{manifest.NAME}", manifest.IN_PLACE)
    try:
        return (InPlaceManifest if int(fields["format"]) == manifest.IN_PLACE else Manifest)(**fields)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise TaxoscopeError(f"{name} is damaged at {place!r}. {_REMEDY}") from None


class Shards:
    """A folder of shards, on disk or behind a URL. Every image read is checked against its digest.

    If the folder holds only an index of other people's tars, `tars` may name where those are now.
    """

    def __init__(self, location: str, tars: str | None = None) -> None:
        self._store: Store
        if is_url(location):
            from .remote import Remote

            self._store = Remote(location)
        else:
            self._store = Folder(Path(location))
        self.location = self._store.location
        name = f"{self.location}/{manifest.NAME}"
        self.manifest = read_manifest(self._store.read(manifest.NAME), self.location)
        self.tars: Tars | None = None
        self.label_key: str | None = None
        self.index_folder = None if tars is None else Path(self.location)  # if `location` is that of the tars
        if isinstance(self.manifest, InPlaceManifest):
            addresses = addresses_of(self.manifest, self.location) if tars is None else find_archives(tars)
            self.tars, self.label_key = Tars(self.manifest, addresses), self.manifest.label_key
        if self.manifest.format == manifest.POOLED and isinstance(self._store, Folder):
            self._store = PooledFolder(Path(location))
        stored = self._store.read(self.manifest.index.name)
        if hashlib.sha256(stored).hexdigest() != self.manifest.index.sha256:
            raise TaxoscopeError(f"{self.location}/{self.manifest.index.name} is damaged. {_REMEDY}")
        self.index: np.ndarray = np.load(io.BytesIO(stored), allow_pickle=False)
        if (
            len(self.index) != self.manifest.counts.get("train", 0) + self.manifest.counts.get("test", 0)
            or self.index["label"].max() >= len(self.manifest.classes)
            or self.index["shard"].max() >= len(self.tars.locations if self.tars else self.manifest.shards)
        ):
            raise TaxoscopeError(f"{name} does not agree with its index. {_REMEDY}")
        self._store.check(self.manifest.shards)
        self.location = self.location if tars is None else absolute(tars)

    def neighbourhoods(self, ids: NDArray[np.int64]) -> NDArray[np.uint32]:
        """Return the shard that each image is shuffled with.

        Other people's tars are often sorted by class, so that only a shuffle over all of them gives mixed batches.
        """
        return np.zeros(len(ids), np.uint32) if self.tars else np.asarray(self.index["shard"][ids])

    def name_of(self, image: int) -> str:
        """Return an image's path and its tar, for a message."""
        shard = self.index["shard"][image]
        tar = self.tars.locations[shard] if self.tars else self.place_of(self.manifest.shards[shard])
        return f"{next(islice(self.paths(), image, None))} in {tar}"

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
        if self.tars and not self.tars.remote and self.tars.size <= most_bytes:
            for start in range(0, len(self.index), _CHECKED):
                self.tars.read(self.index, np.arange(start, min(start + _CHECKED, len(self.index))))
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

    def _as_packed(self, tars: Tars, ids: NDArray[np.int64]) -> list[bytes]:
        images = tars.read(self.index, ids)
        for place in np.flatnonzero(~self.index["plain"][ids]):
            try:
                images[place] = standardise(images[place].__bytes__, None, self.manifest.levels)[0]
            except Unreadable as error:
                raise TaxoscopeError(undecodable(self.name_of(int(ids[place])), str(error))) from None
        return images

    def read(self, ids: NDArray[np.int64]) -> list[bytes]:
        """Return the encoded images as `pack` stores them. Several threads may read at a time."""
        if self.tars:
            return self._as_packed(self.tars, ids)
        shards = self.index["shard"][ids]
        images = [b""] * len(ids)
        for number in np.unique(shards):
            places = np.flatnonzero(shards == number)
            found = self._mending(self.manifest.shards[number], partial(self._images, np.asarray(ids)[places]))
            for place, image in zip(places, found, strict=True):
                images[place] = image
        return images
