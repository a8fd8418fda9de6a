"""Holding images out of a fully labelled set, and thinning it to a long tail."""

import numpy as np
from numpy.typing import NDArray

from ..errors import TaxoscopeError, some
from .ids import Ids
from .lists import LISTS
from .randomness import SampleRng
from .settings import SplitSettings
from .shards import Shards
from .sources.tables import read_table


def _first_of_each_class(shards: Shards, ids: Ids, most: Ids, seed: int) -> NDArray[np.bool_]:
    """Marks up to `most[c]` images of class c. They are ordered by content, so a smaller set lies in a larger."""
    labels = shards.index["label"][ids]
    order = np.lexsort((SampleRng.at(shards.index["digest"][ids], "sizes", seed).uniform("order"), labels))
    place = np.empty(len(ids), np.int64)
    place[order] = np.arange(len(ids)) - labels[order].searchsorted(labels[order])
    marked: NDArray[np.bool_] = place < most[labels]
    return marked


def _listed_counts(names: list[str], table: str) -> tuple[Ids, Ids]:
    rows = {
        name: counts for _, (name, *counts) in read_table(LISTS / f"counts_{table}.csv", ("class", "train", "test"))
    }
    if missing := [name for name in names if name not in rows]:
        raise TaxoscopeError(f"split.counts={table} lacks the classes {some(missing)}. Set split.counts=null.")
    train, test = np.array([rows[name] for name in names]).astype(np.int64).T
    return train, test


def hold_out(shards: Shards, ids: Ids, settings: SplitSettings) -> NDArray[np.bool_]:
    if settings.counts:
        _, listed = _listed_counts(shards.manifest.classes, settings.counts)
        sizes = np.bincount(shards.index["label"][ids], minlength=len(listed))
        most = np.minimum(listed, (sizes * settings.holdout).astype(np.int64))
        return _first_of_each_class(shards, ids, most, settings.seed)
    # Drawn by content, so that copies of one image fall on one side.
    return SampleRng.at(shards.index["digest"][ids], "holdout", settings.seed).bernoulli("out", settings.holdout)


def thin(shards: Shards, ids: Ids, settings: SplitSettings) -> Ids:
    """The training images that a long-tailed or smaller version of the data keeps."""
    names = shards.manifest.classes
    largest = np.bincount(shards.index["label"][ids], minlength=1).max()
    falling = settings.tail ** (np.arange(len(names)) / max(1, len(names) - 1))
    most = np.floor(largest * falling + 1e-9).astype(np.int64).clip(1, settings.per_class)
    if settings.counts:
        most = np.minimum(most, _listed_counts(names, settings.counts)[0])
    return ids[_first_of_each_class(shards, ids, most, settings.seed)]


def thin_scored(shards: Shards, ids: Ids, settings: SplitSettings) -> Ids:
    """The test or held-out images that are scored."""
    if settings.scored_per_class is None:
        return ids
    most = np.full(len(shards.manifest.classes), settings.scored_per_class)
    return ids[_first_of_each_class(shards, ids, most, settings.seed)]
