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


def _stored(folder: Path, wanted: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """A zip file has a checksum. A damaged one is removed, and its entries are made again."""
    for path in folder.glob("*.npz"):
        try:
            with np.load(path, allow_pickle=False) as segment:
                if len(rows := np.flatnonzero(np.isin(digests := segment["digests"], wanted))):
                    bounds, content = segment["bounds"], segment["content"]
                    yield from ((int(digests[row]), content[bounds[row] : bounds[row + 1]].tobytes()) for row in rows)
        except (BadZipFile, ValueError, EOFError, KeyError, TypeError, NotImplementedError):
            path.unlink(missing_ok=True)


def _store(folder: Path, digests: np.ndarray, made: list[bytes]) -> None:
    bounds, content = np.cumsum([0, *map(len, made)]), np.frombuffer(b"".join(made), np.uint8)
    folder.mkdir(exist_ok=True)
    with replacing(folder / f"{uuid.uuid4().hex}.npz") as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, digests=digests, bounds=bounds, content=content)


def derived(shards: Shards, ids: Ids, kind: str, make: Callable[[bytes], bytes]) -> list[bytes]:
    """`make` of each stored image, called in threads and only for those that the cache lacks.

    `kind` names the folder, so it must change whenever `make` does. A cache that cannot be used only costs time.
    """
    digests, found = shards.index["digest"], dict[int, bytes]()
    with suppress(OSError):
        found.update(_stored(cache_folder(lasting=True) / kind, digests[ids]))
    missing = ids[~np.isin(digests[ids], np.array(list(found), np.uint64))]
    missing = np.sort(missing[np.unique(digests[missing], return_index=True)[1]])
    with ThreadPoolExecutor(cores()) as threads, progress("Looking at images", len(missing)) as show:
        for start in range(0, len(missing), _SEGMENT):
            part = missing[start : start + _SEGMENT]
            made = list(threads.map(lambda image: make(shards.read(image)[0]), part[:, None]))
            found.update(zip(digests[part].tolist(), made, strict=True))
            with suppress(OSError):
                _store(cache_folder(lasting=True) / kind, digests[part], made)
            show(start + len(part), "")
    return [found[digest] for digest in digests[ids].tolist()]
