"""The junk frames and the copies among some images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .duplicates import counted_copies
from .ids import Ids
from .inspection import FORMAT, RECORD, inspect_image
from .quality import Limits, limits_for, verdicts
from .shards import Shards
from .shards.derived import derived, own_images


class Faults(NamedTuple):
    """By image."""

    quality: np.ndarray  # what is wrong with the frame, or ""
    copy_of: Ids  # the copy that is counted, or -1

    @property
    def sound(self) -> np.ndarray:
        sound: np.ndarray = (self.quality == "") & (self.copy_of < 0)
        return sound


def find_faults(records: np.ndarray, paths: Sequence[str], limits: Limits, standing: np.ndarray) -> Faults:
    """Of some copies, that of the highest `standing` is counted, then the largest, and then the first by path."""
    areas = records["signature"]["size"].prod(axis=1, dtype=np.int64)
    ranks = np.lexsort((np.array(paths), -areas, -standing.astype(int))).argsort()
    return Faults(np.array(verdicts(records["measures"], limits), str), counted_copies(records["signature"], ranks))


def _records(shards: Shards, ids: Ids) -> list[bytes]:
    return derived(shards, ids, f"inspection-{FORMAT}", lambda stored: inspect_image(stored).tobytes())


def inspect_share(shards: Shards, rank: int, ranks: int) -> None:
    """Inspect the images that this rank embeds, and leave their records in the cache for `inspect_shards`."""
    _records(shards, own_images(shards.index["digest"], np.arange(len(shards.index)), rank, ranks))


def inspect_shards(shards: Shards, labelled: Ids, unlabelled: Ids) -> tuple[Faults, dict[str, float]]:
    """Also the limits of quality that suit these training images. Any other image is held out, and sets nothing."""
    ids = np.arange(len(shards.index))
    records = np.frombuffer(b"".join(_records(shards, ids)), RECORD)
    standing = 2 * np.isin(ids, labelled) + np.isin(ids, unlabelled)
    limits = limits_for(records["measures"][standing > 0], standing[standing > 0] > 1)
    return find_faults(records, list(shards.paths()), limits, standing), limits
