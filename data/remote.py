"""Shards behind an HTTP or S3 URL, fetched when first needed into a cache that a node's ranks share."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

import requests

from ..console import warn
from ..errors import Failed, TaxoscopeError, Unreachable
from ..storage import cache_folder, locked
from ..urls import without_secrets
from .manifest import StoredFile

T = TypeVar("T")
PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)  # seconds before each new try of a shard
OPENING_TRIES = 4  # for the manifest and the index: a mistyped address should be refused soon
_CHUNK = 2**20


class _Transient(Exception):
    """A failure that another try may not meet. Its text is safe to show."""


class Cache:
    """Files named by their checksum. The least recently used make room for a new one."""

    def __init__(self) -> None:
        self.folder = cache_folder()
        try:
            self.limit = int(float(os.environ.get("TAXOSCOPE_CACHE_GB", 50)) * 2**30)
        except ValueError:
            raise TaxoscopeError("TAXOSCOPE_CACHE_GB is not a number. Set it to a size such as 50.") from None

    def _make_room(self, size: int) -> None:
        files = []
        for path in (*self.folder.glob("*.shard"), *self.folder.glob("*.fetching")):
            with suppress(FileNotFoundError):
                files.append((path.stat(), path))
        used = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used + size <= self.limit:
                break
            # A file in use stays readable once unlinked. One that is being fetched is locked, and stays.
            with suppress(TaxoscopeError), locked(path.with_suffix(".lock"), busy="in use"):
                path.unlink(missing_ok=True)
                used -= status.st_size

    def open(self, file: StoredFile, fetch: Callable[[BinaryIO], None]) -> BinaryIO:
        path = self.folder / f"{file.sha256}.shard"
        with locked(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != file.size:
                scratch = path.with_suffix(".fetching")
                try:
                    with locked(self.folder / "room.lock"):
                        self._make_room(file.size)
                        scratch.touch()
                        os.truncate(scratch, file.size)  # so that other ranks count it already
                    with scratch.open("r+b") as out:
                        fetch(out)
                    scratch.replace(path)
                finally:
                    scratch.unlink(missing_ok=True)
            os.utime(path, ns=(time.time_ns(),) * 2)
            return path.open("rb")


class Remote:
    def __init__(self, url: str) -> None:
        self.location = without_secrets(url).rstrip("/")
        try:
            self._url = urlsplit(url)
            known = self._url.scheme in ("http", "https", "s3") and self._url.hostname
        except ValueError:
            known = False
        if not known:
            raise TaxoscopeError(f"Cannot read {self.location}. Give a folder, or an http://, https:// or s3:// URL.")
        self._cache = Cache()

    def _refused(self, name: str, why: object) -> TaxoscopeError:
        return TaxoscopeError(f"Cannot fetch {self.location}/{name}: {why}. Check the URL and the credentials.")

    def _http(self, name: str) -> Iterator[bytes]:
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{name}").geturl()
        try:
            with requests.get(url, stream=True, timeout=(10, 60)) as response:
                if response.status_code in (408, 429) or response.status_code >= 500:
                    raise _Transient(f"HTTP {response.status_code}")
                if not response.ok:
                    raise self._refused(name, f"HTTP {response.status_code}")
                yield from response.iter_content(_CHUNK)
        except requests.RequestException as error:
            raise _Transient(type(error).__name__) from None  # its text may repeat the credentials

    @cached_property
    def _s3_client(self) -> Any:
        import boto3

        return boto3.Session().client("s3")

    def _s3(self, name: str) -> Iterator[bytes]:
        from botocore import exceptions

        key = f"{self._url.path.strip('/')}/{name}".lstrip("/")
        try:
            yield from self._s3_client.get_object(Bucket=self._url.hostname, Key=key)["Body"].iter_chunks(_CHUNK)
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise _Transient(error.response["Error"]["Code"]) from None
            raise self._refused(name, error.response["Error"]["Code"]) from None
        except (exceptions.NoCredentialsError, exceptions.ProfileNotFound, exceptions.ParamValidationError) as error:
            raise self._refused(name, error) from None
        except exceptions.BotoCoreError as error:
            raise _Transient(type(error).__name__) from None

    def _chunks(self, name: str) -> Iterator[bytes]:
        return self._s3(name) if self._url.scheme == "s3" else self._http(name)

    @staticmethod
    def _retrying(attempt: Callable[[], T], pauses: tuple[float, ...]) -> T:
        for pause in pauses:
            with suppress(_Transient):
                return attempt()
            time.sleep(pause)
        return attempt()

    def read(self, name: str) -> bytes:
        try:
            return self._retrying(lambda: b"".join(self._chunks(name)), PAUSES[:OPENING_TRIES])
        except _Transient as error:
            raise Unreachable(f"Cannot fetch {self.location}/{name}: {error}. Check the URL and the server.") from None

    def open(self, file: StoredFile) -> BinaryIO:
        wrong: list[str] = []

        def fetch(out: BinaryIO) -> None:
            out.seek(0)
            digest = hashlib.sha256()
            for chunk in self._chunks(file.name):
                digest.update(chunk)
                if out.tell() + len(chunk) > file.size:
                    break
                out.write(chunk)
            if digest.hexdigest() in wrong:  # the same wrong bytes twice are the server's copy, not the line
                raise TaxoscopeError(f"{self.location}/{file.name} does not match its checksum. Upload it again.")
            if digest.hexdigest() != file.sha256:
                wrong.append(digest.hexdigest())
                raise _Transient("it does not match its checksum")

        try:
            return self._cache.open(file, lambda out: self._retrying(lambda: fetch(out), PAUSES))
        except _Transient as error:
            raise Failed(
                f"Cannot fetch {self.location}/{file.name} in {len(PAUSES) + 1} tries: {error}. "
                "Run the same command again when the server is back."
            ) from None

    def check(self, files: list[StoredFile]) -> None:
        if (size := sum(file.size for file in files)) > self._cache.limit:
            warn(
                f"the shards ({size / 2**30:.2f} GB) do not fit the cache in {self._cache.folder}, so they will be "
                "fetched again and again. Raise TAXOSCOPE_CACHE_GB if the disk allows."
            )
