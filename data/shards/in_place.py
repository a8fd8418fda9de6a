"""Reading images from the tars that an index points into, and noticing a tar that is not as it was indexed."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from ...cache import cached
from ...console import say
from ...errors import TaxoscopeError
from ...urls import is_url
from ..ids import Ids
from .archive import Archive, file_at, look_at
from .listing import MEGABYTE, name_for, read_listing
from .manifest import InPlaceManifest, digest
from .workers import ALONE, Advance, Team, in_parallel

_GAP, _SPAN = 2**14, 2**23  # bytes: images this close together are fetched in one request, up to that size
_REMEDY = "Restore the tars as they were, or index them anew: with `pack --in-place`, or in a new --run folder."


class Changed(TaxoscopeError):
    """The tars are not those that were indexed."""


def addresses_of(manifest: InPlaceManifest, folder: str) -> list[str]:
    """Return where the tars were indexed or, if they and the index in `folder` have moved together, are now."""
    if is_url(folder) or is_url(first := manifest.tars[0].location):
        return [tar.location for tar in manifest.tars]
    moved = [os.path.normpath(f"{folder}/{os.path.relpath(tar.location, manifest.folder)}") for tar in manifest.tars]
    return moved if os.path.exists(moved[0]) and not os.path.exists(first) else [tar.location for tar in manifest.tars]


def _require_as_many(manifest: InPlaceManifest, locations: list[str]) -> None:
    if len(locations) != len(manifest.tars):
        then, now = ({Path(name).name for name in names} for names in ([t.location for t in manifest.tars], locations))
        examples = [f": {min(names)} is {what}" for names, what in ((then - now, "gone"), (now - then, "new")) if names]
        raise Changed(
            f"{len(manifest.tars):,} tars were indexed, and now there are {len(locations):,}{''.join(examples[:1])}. "
            f"{_REMEDY}"
        )


def _changed(location: str, how: str) -> Changed:
    return Changed(f"{location} has changed since it was indexed: {how}. {_REMEDY}")


def _fingerprint(archive: Archive, label_key: str | None, advance: Advance) -> str:
    """Read a file through, unless the user's cache remembers the outcome for this state of it."""
    unread = archive.size

    def read() -> bytes:
        nonlocal unread
        unread = 0
        return read_listing(archive, label_key, False, advance).fingerprint.encode()

    fingerprint = cached("fingerprints", int(name_for(archive, label_key)[:16], 16), read)
    advance(unread)
    return fingerprint.decode()


def require_unchanged(manifest: InPlaceManifest, archives: list[Archive], team: Team = ALONE) -> None:
    """A tar with another time or ETag may only have been copied or touched, so its contents decide."""
    _require_as_many(manifest, [archive.location for archive in archives])
    for tar, archive in zip(manifest.tars, archives, strict=True):
        if archive.size != tar.size:
            raise _changed(archive.location, f"it has {archive.size:,} bytes, and had {tar.size:,}")
        if archive.split != tar.split:
            raise _changed(archive.location, f"its name makes it {archive.split} data, and it was {tar.split} data")
    doubted = [pair for pair in zip(manifest.tars, archives, strict=True) if pair[0].mark != pair[1].mark]
    if not doubted:
        return
    say(f"{len(doubted):,} tars were copied or touched since they were indexed. Checking their contents.")

    def differs(task: int, advance: Advance) -> bool:
        tar, archive = doubted[task]
        return _fingerprint(archive, manifest.label_key, advance) != tar.fingerprint

    names, total = [archive.location for _, archive in doubted], sum(tar.size for tar, _ in doubted)
    outcomes = in_parallel("Checking", names, differs, total, team, MEGABYTE)
    if changed := list(chain(*team.each(lambda: [task for task, outcome in outcomes.items() if outcome]))):
        raise _changed(names[min(changed)], "its images or labels differ")


class Tars:
    """The tars of an index. Several threads may read at a time."""

    def __init__(self, manifest: InPlaceManifest, addresses: list[str]) -> None:
        self._manifest, self._addresses, self._files = manifest, addresses, list(map(file_at, addresses))
        self.locations, self.remote = [file.location for file in self._files], any(map(is_url, addresses))
        self.size = sum(tar.size for tar in manifest.tars)
        _require_as_many(manifest, self.locations)

    def check(self, team: Team = ALONE, expected: bool = False) -> None:
        require_unchanged(self._manifest, look_at(self._addresses, team, expected), team)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        from .ranges import CONNECTIONS

        return ThreadPoolExecutor(CONNECTIONS, "fetch")

    def _read_span(self, rows: list[tuple[int, int, int, int]], again: bool = True) -> list[bytes]:
        """Read images that lie close together in one tar. A row is the tar, an offset, a size and a digest."""
        file, start = self._files[rows[0][0]], rows[0][1]
        try:
            content = file.read(start, rows[-1][1] + rows[-1][2] - start)
        except (FileNotFoundError, PermissionError) as error:
            raise TaxoscopeError(f"Cannot read {file.location}: {error.strerror}. Restore it.") from None
        images = [content[offset - start : offset - start + size] for _, offset, size, _ in rows]
        for image, (_, offset, _, expected) in zip(images, rows, strict=True):
            if digest(image) != expected:
                if not (again and self.remote):
                    raise _changed(file.location, f"the image at byte {offset:,} does not match its checksum")
                file.drop_copy()  # the line or the node's copy may be at fault
                return self._read_span(rows, again=False)
        return images

    def read(self, index: np.ndarray, ids: Ids) -> list[bytes]:
        """Return the images' bytes as the tars hold them."""
        rows, spans = index[ids], list[list[tuple[int, int, int, int]]]()
        order = np.lexsort((rows["offset"], rows["shard"]))
        for row in rows[order][["shard", "offset", "size", "digest"]].tolist():
            span = spans[-1] if spans and spans[-1][0][0] == row[0] else None
            if span and row[1] - span[-1][1] - span[-1][2] < _GAP and row[1] - span[0][1] < _SPAN:
                span.append(row)
            else:
                spans.append([row])
        parts = self._threads.map(self._read_span, spans) if self.remote else map(self._read_span, spans)
        images = [image for part in parts for image in part]
        return [images[place] for place in order.argsort().tolist()]
