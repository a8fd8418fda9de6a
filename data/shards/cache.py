"""Copies of remote shards, which a node's ranks and threads share."""

import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from ...console import warn
from ...errors import TaxoscopeError
from ...storage import cache_folder, cache_limit, checksum, locked
from .manifest import StoredFile

# An unfinished download has its final size in its name, so that other ranks count that already.
_NAME = re.compile(r"([0-9a-f]{64})(?:\.(\d+))?\.(?:shard|fetching)")


class Cache:
    """Files named by their checksum. The least recently used make room for a new one."""

    def __init__(self) -> None:
        self.folder, self.limit = cache_folder(), cache_limit(50)

    def _locked(self, name: str, busy: str | None = None) -> AbstractContextManager[None]:
        return locked(self.folder / f"{name}.lock", busy)

    def _make_room(self) -> None:
        files = []
        for name in filter(None, map(_NAME.fullmatch, os.listdir(self.folder))):
            with suppress(FileNotFoundError):
                status = (path := self.folder / name[0]).stat()
                files.append((status.st_mtime_ns, int(name[2] or status.st_size), name[1], path))
        used = sum(size for _, size, _, _ in files)
        for _, size, sha256, path in sorted(files):
            if used <= self.limit:
                break
            # A file in use stays readable once unlinked. One that is being fetched is locked, and stays.
            with suppress(TaxoscopeError), self._locked(sha256, busy="in use"):
                path.unlink(missing_ok=True)
                used -= size

    def open(self, file: StoredFile, complete: Callable[[Path], None]) -> BinaryIO:
        path = self.folder / f"{file.sha256}.shard"
        with self._locked(file.sha256):
            if not path.exists() or path.stat().st_size != file.size:
                unfinished = path.with_suffix(f".{file.size}.fetching")
                with self._locked("room"):
                    unfinished.touch()
                    self._make_room()
                complete(unfinished)
                unfinished.replace(path)
            os.utime(path, ns=(time.time_ns(),) * 2)
            return path.open("rb")

    def drop(self, file: StoredFile) -> None:
        with self._locked(file.sha256):
            (self.folder / f"{file.sha256}.shard").unlink(missing_ok=True)

    def drop_if_damaged(self, file: StoredFile) -> None:
        """Of all who met the damage, only the first finds it here, so the file is fetched once."""
        path = self.folder / f"{file.sha256}.shard"
        with self._locked(file.sha256):
            if path.exists() and checksum(path) != file.sha256:
                warn(f"the copy of {file.name} in {self.folder} is damaged. Fetching it again.")
                path.unlink()
