"""The files of a cache of a frozen network's output. Each holds entries that are found by an image's digest."""

import hashlib
import uuid
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..methods.backbones.building import Backbone
from ..storage import replacing

FORMAT = 1


def entry_type(shape: tuple[int, ...]) -> np.dtype:
    return np.dtype([("digest", "<u8"), ("tokens", "<f2", shape)])


def cache_name(trunk: Backbone, *seen: object) -> str:
    """Of all that decides an entry, but for its image. `seen` says how views are made."""
    name = hashlib.sha256(repr((FORMAT, *seen, trunk.architecture, trunk.mixed_precision)).encode())
    for key, weight in trunk.state_dict().items():
        if not key.startswith("tail."):
            name.update(weight.cpu().numpy().tobytes())
    return name.hexdigest()[:16]


def write_segment(folder: Path, view: int, entries: np.ndarray, mark: str = "") -> None:
    name = f"view-{view}-{mark}{uuid.uuid4().hex}-crc{zlib.crc32(entries.view(np.uint8).data):08x}.npy"
    with replacing(folder / name) as scratch, scratch.open("wb") as file:
        np.save(file, entries, allow_pickle=False)


def open_segment(path: Path, entry: np.dtype) -> np.memmap | None:
    """None if it is gone, or plainly damaged."""
    try:
        segment: np.memmap = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError, TokenError, FileNotFoundError):
        return None
    return segment if segment.dtype == entry and segment.ndim == 1 else None


def is_intact(segment: np.ndarray, path: Path) -> bool:
    """A file's name ends in the CRC of its entries. Release 1's have none."""
    if stored := path.stem.partition("-crc")[2]:
        return stored == f"{zlib.crc32(segment.view(np.uint8).data):08x}"
    return bool(np.isfinite(segment["tokens"]).all())
