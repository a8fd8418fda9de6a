"""The stored description of a folder of shards. See docs/formats.md."""

import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from ...storage import checksum, flush

FORMAT = 1
POOLED = 2  # the format of a round's photos, whose tars are among the files that the rounds of its run share
NAME = "manifest.json"
# One row an image. The row's number is the image's id.
INDEX = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("label", "<i4"), ("digest", "<u8")])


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
