"""The stored description of a folder of shards. See docs/formats.md."""

import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from ...storage import checksum, flush

FORMAT = 1
POOLED = 2  # the format of a round's photos, whose tars are among the files that the rounds of its run share
IN_PLACE = 3  # the format of an index that points into other people's tars
NAME = "manifest.json"
# One row an image. The row's number is the image's id.
INDEX = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("label", "<i4"), ("digest", "<u8")])
# In place, an image that is not `plain` must be converted to what `pack` would have stored.
IN_PLACE_INDEX = np.dtype([*INDEX.descr, ("plain", "?")])


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


class StoredFile(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # never a path out of the folder
    size: int
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        """Describe a file that has just been written, once it is safely on disk."""
        flush(path)
        return cls(name=path.name, size=path.stat().st_size, sha256=checksum(path))


class Manifest(BaseModel):
    format: int = FORMAT
    classes: list[str]
    counts: dict[str, int]  # images in `train` and in `test`; training images have the lower ids
    longest_side: int
    index: StoredFile
    paths: StoredFile
    shards: list[StoredFile]
    taxonomy: list[tuple[str, str]] | None = None
    skipped: dict[str, str] = {}  # path to reason, from --skip-bad
    levels: dict[str, tuple[float, float]] = {}  # the black and the white of its deep images, by their kind


class IndexedTar(BaseModel):
    location: str  # a path, or a URL without its credentials
    split: str
    size: int
    mark: str  # its time of modification in nanoseconds, or its ETag
    fingerprint: str  # of its samples' names, labels, offsets and digests


class InPlaceManifest(Manifest):
    format: int = IN_PLACE
    shards: list[StoredFile] = []
    tars: list[IndexedTar] = Field(min_length=1)
    label_key: str | None
    folder: str  # where the index was written, so that the tars are found if both move together
