"""Byte ranges of a file behind an HTTP or S3 URL, over connections that are kept, and with retries."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3

from ...console import warn
from ...errors import Failed, TaxoscopeError, Unreachable
from ...urls import without_secrets
from ..sources import download
from ..sources.download import Refused, Transient
from .cache import Cache
from .manifest import StoredFile

T = TypeVar("T")
CONNECTIONS = 32  # that a rank reads over at a time
_local, _creating = threading.local(), threading.Lock()


class _Answer(NamedTuple):
    start: int | None  # None if the server ignored the range, and sends the whole file
    size: int | None  # of the whole file
    mark: str
    chunks: Iterator[bytes]


def _answer(content_range: str | None, length: object, mark: object, chunks: Iterator[bytes]) -> _Answer:
    part = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", content_range or "")
    size = part[2] if part else str(length)
    return _Answer(int(part[1]) if part else None, int(size) if size.isdecimal() else None, str(mark or ""), chunks)


def _refusal(status: int, reason: str) -> Exception:
    if status == 416:
        return Refused("it is empty, or shorter than it was")
    return (Transient if status in (408, 429) or status >= 500 else Refused)(reason)


def _session() -> requests.Session:
    """Return this thread's session. A forked process must not speak over its parent's connections."""
    if getattr(_local, "process", None) != os.getpid():
        _local.process, _local.session = os.getpid(), requests.Session()
    session: requests.Session = _local.session
    return session


@contextmanager
def _over_http(url: str, span: str) -> Iterator[_Answer]:
    headers = {"Accept-Encoding": "identity", "Range": span}
    try:
        with _session().get(url, headers=headers, stream=True, timeout=(10, 45)) as response:
            if not response.ok:
                raise _refusal(response.status_code, f"HTTP {response.status_code}")
            said, chunks = response.headers.get, response.raw.stream(download.CHUNK, decode_content=False)
            yield _answer(said("Content-Range"), said("Content-Length"), said("ETag") or said("Last-Modified"), chunks)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise Transient(type(error).__name__) from None  # its text may repeat the credentials


@cache
def _s3_client(process: int, environment: frozenset[tuple[str, str]]) -> Any:
    """The arguments only tell when a new client is needed."""
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", config=Config(max_pool_connections=CONNECTIONS))


@contextmanager
def _over_s3(url: str, span: str) -> Iterator[_Answer]:
    from botocore import exceptions

    settings, place = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_")), urlsplit(url)
    try:
        with _creating:
            client = _s3_client(os.getpid(), settings)
        said = client.get_object(Bucket=place.hostname, Key=place.path.lstrip("/"), Range=span)
        try:
            chunks = said["Body"].iter_chunks(download.CHUNK)
            yield _answer(said.get("ContentRange"), said.get("ContentLength"), said.get("ETag"), chunks)
        finally:
            said["Body"].close()
    except exceptions.ClientError as error:
        raise _refusal(error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]["Code"]) from None
    except (exceptions.NoCredentialsError, exceptions.ProfileNotFound, exceptions.ParamValidationError) as error:
        raise Refused(error) from None
    except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
        raise Transient(type(error).__name__) from None


@cache
def _warn_of_whole_files(host: str | None, folder: Path) -> None:
    warn(
        f"{host} ignores range requests, so whole files are copied into {folder}. If they do not all fit there, they "
        "are fetched again and again. Then raise TAXOSCOPE_CACHE_GB, or use a server that honours ranges."
    )


class RemoteFile:
    """Several threads may read at a time."""

    def __init__(self, url: str) -> None:
        self._url, self.location = url, without_secrets(url)
        try:
            self._host, self._scheme = urlsplit(url).hostname, urlsplit(url).scheme
        except ValueError:
            self._host = None
        if not self._host or self._scheme not in ("http", "https", "s3"):
            raise TaxoscopeError(f"Cannot read {self.location}. Give a path, or an http://, https:// or s3:// URL.")
        self._copy: StoredFile | None = None  # in the node's cache, once the server has ignored a range

    def _get(self, start: int, last: int | None = None) -> AbstractContextManager[_Answer]:
        span = f"bytes={start}-{'' if last is None else last}"
        return (_over_s3 if self._scheme == "s3" else _over_http)(self._url, span)

    def _pause(self, error: Exception, failures: int, patient: bool = True) -> None:
        """Wait before the next try, or raise the error for the user."""
        if isinstance(error, Refused):
            raise TaxoscopeError(f"Cannot fetch {self.location}: {error}. Check the URL and the credentials.") from None
        if not patient and failures >= min(download.IMPATIENT_PAUSES, len(download.PAUSES)):
            raise Unreachable(f"Cannot fetch {self.location}: {error}. Check the URL and the server.") from None
        if failures >= len(download.PAUSES):
            raise Failed(
                f"Cannot fetch {self.location} in {failures + 1} tries: {error}. "
                "Run the same command again when the server is back."
            ) from None
        time.sleep(download.PAUSES[failures])

    def _retrying(self, attempt: Callable[[], T], patient: bool = True) -> T:
        failures = 0
        while True:
            try:
                return attempt()
            except (Transient, Refused) as error:
                self._pause(error, failures, patient)
                failures += 1

    def stamp(self) -> tuple[int, str]:
        """Return the size, and the ETag or else the time of the last change. Signed URLs allow no HEAD request."""

        def attempt() -> tuple[int, str]:
            with self._get(0, 0) as answer:
                if answer.start is not None or answer.size is None:
                    received = sum(map(len, answer.chunks))  # to the end, which frees the connection for the next
                if answer.size is None and answer.start is not None:
                    raise Refused("the server does not tell its size")
                return received if answer.size is None else answer.size, answer.mark

        return self._retrying(attempt, patient=False)

    def chunks(self, size: int, start: int = 0) -> Iterator[bytes]:
        """Yield the bytes from `start` to `size`. After a break, the next request goes on where it happened."""
        failures = 0
        while start < size:
            try:
                with self._get(start) as answer:
                    if answer.size not in (None, size):
                        raise Refused("its size has changed while it was read")
                    if (at := answer.start or 0) > start:
                        raise Transient("the server sent another part than was asked for")
                    for chunk in answer.chunks:
                        at += len(chunk)
                        if at > start:
                            yield chunk[start - at :]
                            start, failures = at, 0
                if start < size:
                    raise Transient("the answer was cut short")
            except (Transient, Refused) as error:
                self._pause(error, failures)
                failures += 1

    def _from_copy(self, copy: StoredFile, offset: int, size: int) -> bytes:
        def complete(path: Path) -> None:
            with path.open("ab") as file:
                file.writelines(self.chunks(copy.size, file.tell()))

        _warn_of_whole_files(self._host, (copies := Cache()).folder)
        with copies.open(copy, complete) as file:
            return os.pread(file.fileno(), size, offset)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer if the file ends first."""

        def attempt() -> bytes:
            with self._get(offset, offset + size - 1) as answer:
                if answer.start is None:
                    whole = sum(map(len, answer.chunks)) if answer.size is None else answer.size
                    name = hashlib.sha256(f"{self.location} {whole} {answer.mark}".encode()).hexdigest()
                    self._copy = StoredFile(name="copy", size=whole, sha256=name)
                    return b""
                content = b"".join(answer.chunks)
                if answer.start != offset or len(content) < min(size, (answer.size or 0) - offset):
                    raise Transient("the server sent another part than was asked for")
                return content[:size]

        content = b"" if self._copy or not size else self._retrying(attempt)
        return self._from_copy(self._copy, offset, size) if self._copy else content

    def drop_copy(self) -> None:
        """Give up the node's copy, if there is one, so that the next read asks the server."""
        if self._copy:
            Cache().drop(self._copy)
