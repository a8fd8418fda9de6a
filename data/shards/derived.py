"""Small things that are made from one image each, such as thumbnails, kept in the user's cache by its digest."""

from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from ...cache import Store
from ...console import progress
from ...processes import cores
from ..ids import Ids
from .reading import Shards

_CHUNK = 256  # images


def own_images(digests: np.ndarray, ids: Ids, rank: int, ranks: int) -> Ids:
    """Return this rank's share of `ids`. An image has one owner, whatever is made of it and whatever is missing."""
    mine: Ids = ids[digests[ids] % np.uint64(ranks) == rank]
    return mine


def lacking(ids: Ids, keys: list[int], found: Container[int]) -> Ids:
    """Return those of `ids` whose `keys` are not in `found`, in order and with one image for each key."""
    images = {key: image for key, image in zip(keys, ids.tolist(), strict=True) if key not in found}
    return np.sort(np.fromiter(images.values(), np.int64))


def derived(shards: Shards, ids: Ids, kind: str, make: Callable[[bytes], bytes]) -> list[bytes]:
    """Return `make` of each stored image. It is called in threads, and only for those that the cache lacks.

    `kind` names the entries, so it must change whenever `make` does.
    """
    digests = shards.index["digest"]
    with closing(Store(kind).refresh()) as store, ThreadPoolExecutor(cores()) as threads:
        found = store.get(keys := digests[ids].tolist())
        with progress("Looking at images", len(missing := lacking(ids, keys, found))) as show:
            for start in range(0, len(missing), _CHUNK):
                chunk = missing[start : start + _CHUNK]
                made = threads.map(lambda image: make(shards.read(image)[0]), chunk[:, None])
                store.put(entries := dict(zip(digests[chunk].tolist(), made, strict=True)))
                found |= entries
                show(start + len(chunk), "")
    return [found[key] for key in keys]
