"""Replacing a run's files that people edit. A copy of each, as it was last written, shows whether they have."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..console import say
from ..storage import checksum, keep_aside, replacing


def _same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and checksum(first) == checksum(second)


def last_written(path: Path) -> Path:
    return path.with_name(f".{path.name}.seen")


def is_edited(path: Path) -> bool:
    return os.path.lexists(path) and not _same(path, last_written(path))


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that then becomes `path`. A file that someone has changed is kept, and a line says where."""
    with replacing(last_written(path)) as copy, replacing(path) as scratch:
        yield scratch
        shutil.copyfile(scratch, copy)
        if is_edited(path) and not _same(path, scratch):
            archived = (kept for kept in path.parent.glob(f"rounds/*/{path.name}") if _same(path, kept))
            say(f"{path} may have been edited. That version is kept as {next(archived, None) or keep_aside(path)}.")
        last_written(path).unlink(missing_ok=True)  # After a kill, a stale copy would make the new file look edited.
