"""One tar or Parquet file of someone else's, on disk or behind a URL."""

import io
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from ...console import progress
from ...errors import Failed, TaxoscopeError, Unreachable
from ...urls import is_url
from ..sources.patterns import is_parquet, shown, splits_of
from ..sources.samples import Measure, Remarks, Sample
from ..sources.tar_members import DamagedTar, TarMembers
from ..sources.tars import tar_samples
from .workers import ALONE, Advance, Team

if TYPE_CHECKING:
    from .ranges import RemoteFile

_BUFFER = 2**20
_THREADS = 16  # that ask for the files' sizes


class LocalFile:
    """A path, with the methods of a `RemoteFile`."""

    def __init__(self, path: str) -> None:
        self.location = path

    def stamp(self) -> tuple[int, str]:
        try:
            status = os.stat(self.location)
        except OSError as error:
            raise TaxoscopeError(
                f"Cannot read {self.location}: {error.strerror}. Restore it, or say where the files are now."
            ) from None
        return status.st_size, str(status.st_mtime_ns)

    def chunks(self, size: int) -> Iterator[bytes]:
        with open(self.location, "rb", buffering=0) as file:
            while chunk := file.read(_BUFFER):
                yield chunk

    def read(self, offset: int, size: int) -> bytes:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def drop_copy(self) -> None:
        """A local file is the original, so there is no copy to drop."""


def file_at(location: str) -> "LocalFile | RemoteFile":
    if not is_url(location):
        return LocalFile(location)
    from .ranges import RemoteFile

    return RemoteFile(location)


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], advance: Advance) -> None:
        self._chunks, self._advance, self._rest = chunks, advance, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(room), len(self._rest))
        room[:count], self._rest = self._rest[:count], self._rest[count:]
        self._advance(count)
        return count

    def close(self) -> None:
        if isinstance(self._chunks, Generator):
            self._chunks.close()
        super().close()


class _Seekable(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, room: Any) -> int:
        content = self._read(self._at, max(0, min(len(room), self._size - self._at)))
        room[: len(content)] = content
        self._at += len(content)
        return len(content)


class Archive(NamedTuple):
    address: str  # may hold credentials, so only `location` is ever shown or stored
    split: str
    size: int
    mark: str  # changes when the file does: its time of modification, or its ETag

    @property
    def location(self) -> str:
        return shown(self.address)

    @contextmanager
    def _members(self, advance: Advance) -> Iterator[TarMembers]:
        try:
            with closing(_Stream(file_at(self.address).chunks(self.size), advance)) as stream:
                yield TarMembers(io.BufferedReader(stream, _BUFFER))
        except DamagedTar as error:
            raise TaxoscopeError(f"Cannot read {self.location}: {error}. Fetch it again.") from None

    def _seekable(self) -> BinaryIO:
        return io.BufferedReader(_Seekable(file_at(self.address).read, self.size))

    def samples(
        self, label_key: str | None, measure: Callable[[bytes], Measure], advance: Advance
    ) -> tuple[list[Sample], Remarks]:
        """Read the file through. `advance` hears of its bytes as they pass."""
        remarks = Remarks()
        if is_parquet(self.address):
            from ..sources.parquet import parquet_samples

            samples = list(parquet_samples(self._seekable(), self.location, label_key, remarks))
            advance(self.size)
            return samples, remarks
        with self._members(advance) as members:
            return list(tar_samples(members, label_key, measure, remarks)), remarks

    def contents(self) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the bytes of everything in the file that may be an image, in order."""
        if is_parquet(self.address):
            from ..sources.parquet import parquet_images

            yield from parquet_images(self._seekable(), self.location)
            return
        with self._members(lambda _: None) as members:
            yield from ((offset, content or b"") for _, offset, content in members)


def look_at(addresses: list[str], team: Team = ALONE, expected: bool = False) -> list[Archive]:
    """Find each file's size and mark. If they were there before, as `expected` says, a silent server is a failure."""

    def stamps() -> list[tuple[int, str]]:
        found, threads = list[tuple[int, str]](), ThreadPoolExecutor(_THREADS)
        try:
            with progress("Finding files", len(addresses)) as show:
                for stamp in threads.map(lambda address: file_at(address).stamp(), addresses):
                    found.append(stamp)
                    show(len(found), "")
                    team.obey()
        except Unreachable as error:
            raise Failed(str(error)) if expected else error from None  # a failure is one that Slurm tries again
        finally:
            threads.shutdown(cancel_futures=True)
        return found

    found = zip(addresses, splits_of(addresses), team.on_first(stamps), strict=True)
    return [Archive(address, split, size, mark) for address, split, (size, mark) in found]
