"""The one store of what can be computed again, such as features, trunk outputs and thumbnails.

It maps 64-bit keys to bytes, in segment files that never change. Whatever goes wrong with a file is a cache miss.
A file's modification time is its last use. A process sets that time ahead while it needs the file, as a lease that
eviction respects on every node and that expires if the process is killed.
"""

import os
import shutil
import time
import uuid
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from glob import escape, glob
from pathlib import Path
from typing import Self

import numpy as np

from .console import progress
from .storage import cache_folder, cache_limit, replacing

DEFAULT_GB, LEASE_SECONDS = 20, 3600
SEGMENT_ENTRIES, SEGMENT_BYTES = 256, 2**25  # Either makes a segment full.
MOST_SMALL = 16  # When this many segments are not full, they are merged.
# A segment holds the number of its entries, a row for each in the order of their keys, and then their bytes.
_ROW = np.dtype([("key", "<u8"), ("start", "<u8"), ("size", "<u4"), ("crc", "<u4")])
_NAME = "[0-9a-f]" * 32 + ".segment"


def _set_last_use(paths: Iterable[str], seconds_ahead: float) -> None:
    for path in list(paths):
        with suppress(OSError):
            os.utime(path, (time.time() + seconds_ahead,) * 2)


def _evict(root: Path, limit: int) -> int:
    """Remove the least recently used files that have no lease until `limit` is met, and return the bytes that stay."""
    files = []
    for pattern, grace in ((f"*/{_NAME}", 0), (f"*/.{_NAME}.*.partial", LEASE_SECONDS)):
        for path in root.glob(pattern):
            with suppress(OSError):
                files.append(((status := path.stat()).st_mtime + grace, status.st_size, path))
    used = sum(size for _, size, _ in files)
    for last_use, size, path in sorted(files):
        if used > limit and last_use <= time.time():
            with suppress(OSError):
                path.unlink(missing_ok=True)
                used -= size
    return used


class Store:
    """The entries of one `kind`, a name that must change whenever their meaning does. Threads may share a store."""

    def __init__(self, kind: str, lasting: bool = True) -> None:
        self.folder, self._limit = cache_folder(lasting) / "store" / kind, cache_limit(DEFAULT_GB)
        self._tables, self._segment_of = dict[str, np.ndarray](), dict[int, str]()
        self._unsaved, self._unsaved_bytes, self._bytes_until_eviction = dict[int, bytes](), 0, 0
        self._leased, self._renewed, self._flushed = set[str](), time.monotonic(), time.monotonic()
        weakref.finalize(self, _set_last_use, self._leased, 0)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)

    def _add(self, path: str, table: np.ndarray) -> None:
        self._tables[path] = table
        self._segment_of.update(dict.fromkeys(table["key"].tolist(), path))

    def _remove(self, path: str) -> None:
        self._tables.pop(path, None)
        with suppress(OSError):
            os.unlink(path)

    def _lease(self, paths: Iterable[str]) -> None:
        self._leased |= (new := set(paths) - self._leased)
        if time.monotonic() - self._renewed > LEASE_SECONDS / 6:
            new, self._renewed = self._leased, time.monotonic()
        _set_last_use(new, LEASE_SECONDS)

    def refresh(self) -> Self:
        """Take note of the segments that have come or gone since the last call."""
        paths = set(glob(f"{escape(str(self.folder))}/{_NAME}"))
        self._tables = {path: table for path in paths if (table := self._tables.get(path)) is not None}
        unread = sorted(paths.difference(self._tables))
        with progress("Opening the cache", len(unread) if len(unread) > 100 else 0) as show:
            for done, path in enumerate(unread, 1):
                with suppress(OSError), open(path, "rb") as file:
                    size, count = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
                    table = np.fromfile(file, _ROW, min(count, size // _ROW.itemsize))
                    if 8 + table.nbytes + table["size"].sum() == size and (table["start"] <= size).all():
                        self._add(path, table)
                    else:
                        self._remove(path)
                show(done, "")
        return self

    def locate(self, keys: Iterable[int]) -> dict[int, str]:
        """Return the segment of each of `keys` that is on disk, and lease those segments."""
        found = {key: path for key in keys if (path := self._segment_of.get(key, "")) in self._tables}
        self._lease(found.values())
        return found

    def get(self, keys: Collection[int]) -> dict[int, bytes]:
        """Return the sound entries among `keys`. A damaged segment is removed."""
        unsaved, by_segment = self._unsaved, defaultdict[str, list[int]](list)
        found = {key: unsaved[key] for key in keys if key in unsaved}
        for key, path in self.locate(keys).items():
            by_segment[path].append(key)
        with progress("Reading the cache", len(keys) if len(keys) > 50_000 else 0) as show:
            for path, wanted in by_segment.items():
                with suppress(OSError, KeyError), open(path, "rb", buffering=0) as file:
                    table = self._tables[path]
                    rows = table.take(table["key"].searchsorted(np.array(wanted, np.uint64)), mode="clip")
                    for key, (_, start, size, crc) in zip(wanted, rows.tolist(), strict=True):
                        if zlib.crc32(entry := os.pread(file.fileno(), size, start), key % 2**32) == crc:
                            found[key] = entry
                        else:
                            self._remove(path)
                show(len(found), "")
        return found

    def room(self) -> int:
        """Return the bytes that the disk can take, less a reserve for checkpoints and whatever else lies on it."""
        with suppress(OSError):
            disk = shutil.disk_usage(self.folder)
            return max(0, disk.free - min(2**30, disk.total // 20))
        return 0

    def put(self, entries: dict[int, bytes]) -> bool:
        """Add `entries`, which are written once they fill a segment. Return False if a write failed."""
        self._unsaved |= entries
        self._unsaved_bytes += sum(map(len, entries.values()))
        full = len(self._unsaved) >= SEGMENT_ENTRIES and time.monotonic() - self._flushed > 1
        return self.flush() if full or self._unsaved_bytes >= SEGMENT_BYTES else True

    def flush(self) -> bool:
        """Write what has been added as one segment, and return whether that was possible."""
        entries = sorted(self._unsaved.copy().items())
        self._unsaved, self._unsaved_bytes, self._flushed = {}, 0, time.monotonic()
        if not entries:
            return True
        table = np.array([(key, 0, len(entry), zlib.crc32(entry, key % 2**32)) for key, entry in entries], _ROW)
        table["start"] = 8 + table.nbytes + table["size"].cumsum() - table["size"]
        content = b"".join([len(table).to_bytes(8, "little"), table.tobytes(), *(entry for _, entry in entries)])
        with suppress(OSError):
            self.folder.parents[1].mkdir(0o700, exist_ok=True)  # The cache may have been deleted meanwhile.
            self.folder.mkdir(parents=True, exist_ok=True)
            self._bytes_until_eviction -= len(content)
            if self._bytes_until_eviction < 0:  # Eviction looks at every file, so it does not precede every write.
                used = _evict(self.folder.parent, self._limit - len(content))
                self._bytes_until_eviction = max(self._limit, used) // 16
            if len(content) <= self.room():
                with replacing(path := self.folder / f"{uuid.uuid4().hex}.segment") as scratch:
                    scratch.write_bytes(content)
                    _set_last_use([str(scratch)], LEASE_SECONDS)
                self._add(str(path), table)
                self._lease([str(path)])
                return True
        return False

    def close(self) -> None:
        """Flush, merge the small segments if there are many, and end all leases. The store can be used again."""
        small = [path for path, table in self._tables.items() if len(table) < SEGMENT_ENTRIES]
        merged = small if len(small) >= MOST_SMALL else []
        self._unsaved |= self.get([key for path in merged for key in self._tables[path]["key"].tolist()])
        for path in merged if self.flush() else ():
            self._remove(path)
        _set_last_use(self._leased, 0)
        self._leased.clear()


def cached(kind: str, key: int, make: Callable[[], bytes]) -> bytes:
    """Return a single entry, which is made and stored if the cache lacks it."""
    with closing(Store(kind).refresh()) as store:
        if key not in (found := store.get([key])):
            store.put(found := {key: make()})
        return found[key]
