"""Replacing a run's files that people edit. A copy of each, as last written or read, shows what they changed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..console import say, warn
from ..storage import checksum, keep_aside, replacing
from .run import Run


def _same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and checksum(first) == checksum(second)


def last_seen(run: Run, path: Path) -> Path:
    return run.folder / f".{path.name}.seen"


def _read_mark(run: Run, path: Path) -> Path:
    return run.folder / f".{path.name}.read"


def _note_seen(run: Run, path: Path, content: bytes) -> None:
    with replacing(last_seen(run, path)) as scratch:
        scratch.write_bytes(content)


def note_read(run: Run, path: Path, content: bytes) -> None:
    """Say that the edits which `content` holds have been used."""
    if not (seen := last_seen(run, path)).exists() or seen.read_bytes() != content:
        _read_mark(run, path).touch()
        _note_seen(run, path, content)


def _save_edits(run: Run, path: Path, fresh: Path) -> None:
    seen = last_seen(run, path)
    if not os.path.lexists(path) or _same(path, fresh) or (_same(path, seen) and not _read_mark(run, path).exists()):
        return
    copy = next((past.folder / path.name for past in run.earlier()[-1:] if _same(path, past.folder / path.name)), None)
    if _same(path, seen):
        say(f"The edits in {path} were used. The edited file is kept as {copy or keep_aside(path)}.")
    elif seen.exists() or not copy:
        flags = dict.fromkeys(run.correctable, "--labels") | {run.taxonomy_file: "--taxonomy"}
        advice = f" To use it, pass it as {flags[path]}." if path in flags else ""
        warn(f"{path} may hold changes that were not used. It is kept as {copy or keep_aside(path)}.{advice}")


@contextmanager
def publishing(run: Run, path: Path) -> Iterator[Path]:
    """As `replacing`, but a file that someone else has changed is kept aside."""
    with replacing(path) as scratch:
        yield scratch
        content = scratch.read_bytes()
        _save_edits(run, path, scratch)
        last_seen(run, path).unlink(missing_ok=True)  # after a kill, a stale copy would make the new file look edited
    _read_mark(run, path).unlink(missing_ok=True)
    _note_seen(run, path, content)


def publish_copy(run: Run, source: Path, path: Path) -> None:
    with publishing(run, path) as scratch:
        shutil.copyfile(source, scratch)
