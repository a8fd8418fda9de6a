"""Small things that are made from one image each, such as thumbnails, kept in the user's cache by its digest."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ...console import progress
from ...processes import cores
from ...storage import cache_folder, replacing
from ..ids import Ids
from .reading import Shards

_SEGMENT = 1024  # images in a file


def own_images(digests: np.ndarray, ids: Ids, rank: int, ranks: int) -> Ids:
    """Return this rank's share of `ids`. An image has one owner, whatever is made of it and whatever is missing."""
    mine: Ids = ids[digests[ids] % np.uint64(ranks) == rank]
    return mine


def places_in(wanted: np.ndarray, digests: np.ndarray) -> tuple[Ids, Ids]:
    """Return the rows of `digests` that are in the sorted `wanted`, and their places there, by bisection."""
    places = wanted.searchsorted(digests)
    rows = np.flatnonzero(places < len(wanted))
    rows = rows[wanted[places[rows]] == digests[rows]]
    return rows, places[rows]


def _stored(folder: Path, wanted: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """Yield places in `wanted`, with their entries. A file that fails its checksum is removed, to be made again."""
    paths = list(folder.glob("*.npz"))
    with progress("Opening the cache", len(paths)) as show:
        for done, path in enumerate(paths, 1):
            try:
                with np.load(path, allow_pickle=False) as segment:
                    rows, places = places_in(wanted, segment["digests"])
                    if len(rows):
                        bounds, content = segment["bounds"], segment["content"].tobytes()
                        entries = map(slice, bounds[rows].tolist(), bounds[rows + 1].tolist())
                        yield from zip(places.tolist(), map(content.__getitem__, entries), strict=True)
            except (BadZipFile, ValueError, EOFError, KeyError, IndexError, TypeError, NotImplementedError):
                path.unlink(missing_ok=True)
            show(done, "")


def _store(folder: Path, digests: np.ndarray, made: list[bytes]) -> None:
    bounds, content = np.cumsum([0, *map(len, made)]), np.frombuffer(b"".join(made), np.uint8)
    folder.mkdir(exist_ok=True)
    with replacing(folder / f"{uuid.uuid4().hex}.npz") as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, digests=digests, bounds=bounds, content=content)


def derived(shards: Shards, ids: Ids, kind: str, make: Callable[[bytes], bytes]) -> list[bytes]:
    """`make` of each stored image, called in threads and only for those that the cache lacks.

    `kind` names the folder, so it must change whenever `make` does. A cache that cannot be used only costs time.
    """
    digests = shards.index["digest"]
    wanted, first, places = np.unique(digests[ids], return_index=True, return_inverse=True)
    found, absent = [b""] * len(wanted), np.ones(len(wanted), bool)
    with suppress(OSError):
        for place, entry in _stored(cache_folder(lasting=True) / kind, wanted):
            found[place], absent[place] = entry, False
    missing = np.sort(ids[first[absent]])
    with ThreadPoolExecutor(cores()) as threads, progress("Looking at images", len(missing)) as show:
        for start in range(0, len(missing), _SEGMENT):
            part = missing[start : start + _SEGMENT]
            made = list(threads.map(lambda image: make(shards.read(image)[0]), part[:, None]))
            for place, entry in zip(wanted.searchsorted(digests[part]).tolist(), made, strict=True):
                found[place] = entry
            with suppress(OSError):
                _store(cache_folder(lasting=True) / kind, digests[part], made)
            show(start + len(part), "")
    return [found[place] for place in places.tolist()]
