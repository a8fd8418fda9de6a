"""Shards behind an HTTP or S3 URL, fetched when first needed into a cache that a node's ranks share."""

import io
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from ...console import warn
from ...errors import Failed, TaxoscopeError, Unreachable
from ...storage import checksum
from ...urls import without_secrets
from ..sources import download
from ..sources.download import Refused, Transient, WrongFile
from ..sources.patterns import NAME_THE_FILES
from .cache import Cache
from .manifest import NAME, StoredFile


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

    @cached_property
    def _s3_client(self) -> Any:
        import boto3

        return boto3.Session().client("s3")

    def _s3(self, name: str, out: BinaryIO, size: int | None) -> None:
        from botocore import exceptions

        key = f"{self._url.path.strip('/')}/{name}".lstrip("/")
        try:
            answer = self._s3_client.get_object(Bucket=self._url.hostname, Key=key, **download.range_from(out.tell()))
            download.append(out, answer.get("ContentRange"), answer["Body"].iter_chunks(download.CHUNK), size)
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise download.failure(status, error.response["Error"]["Code"], out) from None
        except (exceptions.NoCredentialsError, exceptions.ProfileNotFound, exceptions.ParamValidationError) as error:
            raise Refused(error) from None
        except exceptions.BotoCoreError as error:
            raise Transient(type(error).__name__) from None

    def _extend(self, name: str, size: int | None, out: BinaryIO) -> None:
        """Add the rest of a file to `out`."""
        if size and out.tell() >= size:
            return
        try:
            if self._url.scheme == "s3":
                self._s3(name, out, size)
            else:
                download.over_http(self._url._replace(path=f"{self._url.path.rstrip('/')}/{name}").geturl(), out, size)
        except Refused as why:
            other = f" {NAME_THE_FILES}" if name == NAME else ""
            raise TaxoscopeError(
                f"Cannot fetch {self.location}/{name}: {why}. Check the URL and the credentials.{other}"
            ) from None

    def read(self, name: str) -> bytes:
        try:
            download.retrying(out := io.BytesIO(), partial(self._extend, name, None), patient=False)
        except Transient as error:
            raise Unreachable(f"Cannot fetch {self.location}/{name}: {error}. Check the URL and the server.") from None
        return out.getvalue()

    def open(self, file: StoredFile) -> BinaryIO:
        def sound(path: Path) -> bool:
            return checksum(path) == file.sha256

        extend = partial(self._extend, file.name, file.size)
        try:
            return self._cache.open(file, lambda path: download.complete(path, extend, sound, patient=True))
        except WrongFile:
            raise TaxoscopeError(f"{self.location}/{file.name} does not match its checksum. Upload it again.") from None
        except Transient as error:
            raise Failed(
                f"Cannot fetch {self.location}/{file.name} in {len(download.PAUSES) + 1} tries: {error}. "
                "Run the same command again when the server is back."
            ) from None

    def drop_if_damaged(self, file: StoredFile) -> None:
        self._cache.drop_if_damaged(file)

    def check(self, files: list[StoredFile]) -> None:
        if (size := sum(file.size for file in files)) > self._cache.limit:
            warn(
                f"the shards ({size / 2**30:.2f} GB) do not fit the cache in {self._cache.folder}, so they will be "
                "fetched again and again. Raise TAXOSCOPE_CACHE_GB if the disk allows."
            )
