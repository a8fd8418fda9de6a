"""The pictures that the page shows. Each is asked for by its id in the round, never by a path."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from ...data.shards import Shards
from ...data.sources.content import matches_key
from ...data.sources.images import Unreadable, open_stored, standardise
from ..annotations.replay import Assignments

TILE, LARGEST = 288, 4096  # pixels


def stored_copy(shards: Shards, image: int) -> bytes:
    return shards.read(np.array([image]))[0]


def tile(shards: Shards, image: int) -> bytes:
    picture, out = open_stored(stored_copy(shards, image)), io.BytesIO()
    picture.thumbnail((TILE, TILE), Image.Resampling.BILINEAR, reducing_gap=1)
    picture.convert("RGB").save(out, "JPEG", quality=82)
    return out.getvalue()


def original(folder: Path, current: Assignments, image: int) -> bytes | None:
    """None if the file has gone, or is no longer that photo."""
    with suppress(OSError, Unreadable):
        if (path := folder / current.paths[image]).is_file() and ".." not in Path(current.paths[image]).parts:
            raw = path.read_bytes()
            if matches_key(raw, current.round.inputs.contents[image]):
                return raw
    return None


def full_size(folder: Path, shards: Shards, current: Assignments, image: int) -> bytes:
    """As a JPEG or PNG."""
    with suppress(Unreadable):
        if raw := original(folder, current, image):
            return standardise(lambda: raw, LARGEST, shards.manifest.levels)[0]
    return stored_copy(shards, image)
