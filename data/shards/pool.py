"""Images that are packed once, however many folders of shards list them and under whatever labels."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ...processes import cores
from ...storage import checksum, replacing
from ..ids import Ids
from ..sources.content import content_hash
from ..sources.depth import Levels
from ..sources.levels import find_levels
from ..sources.source import Source
from .manifest import INDEX, StoredFile, digest
from .writing import Written, cut_up, write_shards

CATALOGUE = "catalogue.npz"
SETTLED_SECONDS = 3  # a file that changed more recently could change again without its times showing it
# `original` is the digest of a user's file, and `limit` the side that it was shrunk to, or 0.
_IMAGES = np.dtype(
    [(name, "<u8") for name in ("original", "limit", "offset", "size", "digest", "side")] + [("tar", "S64")]
)
_FILES = np.dtype([(name, "<u8") for name in ("stamp", "original", "content")])


class Hashes(NamedTuple):
    original: int
    content: int


class _Place(NamedTuple):
    offset: int
    size: int
    digest: int
    side: int
    tar: bytes  # its SHA-256, which is its name


class Pool:
    """Tars in `folder`, and a catalogue that only saves work. Nothing there changes until `commit`."""

    def __init__(self, folder: Path, source: Source) -> None:
        self._folder, self.source, self._new = folder, source, list[Path]()
        self.packed = list[int]()  # the images of the source that `write` has listed, in the order of their ids
        images, files = np.empty(0, _IMAGES), np.empty(0, _FILES)
        self.levels: Levels = {}  # of the images that it has
        with (
            suppress(OSError, ValueError, EOFError, KeyError, TypeError, BadZipFile, NotImplementedError),
            np.load(folder / CATALOGUE, allow_pickle=False) as stored,
        ):
            self.levels = {kind: (low, high) for kind, (low, high) in json.loads(str(stored["levels"])).items()}
            images, files = stored["images"].astype(_IMAGES), stored["files"].astype(_FILES)
        self._places = {(original, limit): _Place(*place) for original, limit, *place in images.tolist()}
        self._seen = {stamp: Hashes(*hashes) for stamp, *hashes in files.tolist()}
        self._settled: dict[int, Hashes] = {}
        with ThreadPoolExecutor(cores()) as threads:
            self.hashes = list(threads.map(self._hashes, range(len(source))))  # None where a file cannot be read

    def _hashes(self, image: int) -> Hashes | None:
        """A file is read only if it is new, or its size or times have changed."""
        item = self.source.item(image)
        with suppress(OSError):  # packing reports it
            status = (file := Path(item.file).absolute()).stat()
            marks = file, item.offset, item.size, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            settled = time.time() - status.st_ctime > SETTLED_SECONDS
            if not (hashes := self._seen.get(stamp := digest(ascii(marks).encode()))):
                hashes = Hashes(digest(raw := item.read()), content_hash(raw))
            if settled:
                self._settled[stamp] = hashes
            return hashes
        return None

    def _sound(self, tar: bytes) -> StoredFile | None:
        path = self._folder / f"{tar.decode()}.tar"
        if path.is_file() and checksum(path) == path.stem:
            return StoredFile(name=path.name, size=path.stat().st_size, sha256=path.stem)
        return None

    def write(self, scratch: Path, images: Ids, classes: list[str], max_side: int | None) -> Written:
        """As `write_shards`, with rows in the order of `images`. Those that it lacks go into tars in `scratch`.

        A tar that holds any other image is not used again, so that it can go with the last folder that lists it.
        """
        keys = {n: (hashes.original, max_side or 0) for n in images.tolist() if (hashes := self.hashes[n])}
        found = {n: self._places[key] for n, key in keys.items() if key in self._places}
        wanted = set(keys.values())
        unwanted = {place.tar for key, place in self._places.items() if key not in wanted}
        files = {tar: file for tar in {place.tar for place in found.values()} - unwanted if (file := self._sound(tar))}
        found = {n: place for n, place in found.items() if place.tar in files}
        missing, unreadable = images[~np.isin(images, list(found))], dict[int, str]()
        self.levels = self.source.levels = find_levels(
            self.source, missing.tolist(), {**self.source.levels, **self.levels}
        )
        if len(missing):
            parts = {scratch / f"images-{number:06d}.tar": part for number, part in enumerate(cut_up(missing))}
            tars, rows, sides, unreadable = write_shards(self.source, parts, classes, max_side, bare=True)
            packed = (n for n in missing.tolist() if n not in unreadable)
            for n, (tar, offset, size, _, hashed), side in zip(packed, rows.tolist(), sides, strict=True):
                found[n] = _Place(offset, size, hashed, side, tars[tar].sha256.encode())
            for number, file in enumerate(tars):
                if number in rows["shard"]:
                    self._new.append((scratch / file.name).rename(scratch / f"{file.sha256}.tar"))
                    files[file.sha256.encode()] = file.model_copy(update={"name": self._new[-1].name})
                else:
                    (scratch / file.name).unlink()
        self._places = {key: found[n] for n, key in keys.items() if n in found}
        places = {n: found[n] for n in images.tolist() if n in found}
        self.packed = list(places)
        numbers = {tar: number for number, tar in enumerate(dict.fromkeys(place.tar for place in places.values()))}
        labels = self.source.labels
        index = [(numbers[p.tar], p.offset, p.size, labels[n], p.digest) for n, p in places.items()]
        return Written(
            [files[tar] for tar in numbers], np.array(index, INDEX), [p.side for p in places.values()], unreadable
        )

    def commit(self) -> None:
        """Take in the new tars."""
        self._folder.mkdir(exist_ok=True)
        for tar in self._new:
            tar.replace(self._folder / tar.name)
        images = np.array([(*key, *place) for key, place in self._places.items()], _IMAGES)
        files = np.array([(stamp, *hashes) for stamp, hashes in self._settled.items()], _FILES)
        with replacing(self._folder / CATALOGUE) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, images=images, files=files, levels=json.dumps(self.levels))
