"""Files that are whole or absent, carry a version, and have one writer."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import NewerFormat, TaxoscopeError
from .lease import locked as locked

if TYPE_CHECKING:
    from pydantic import BaseModel

SHARED = ".shared"  # in a run: what its rounds have in common, named by content


def flush(path: Path) -> None:
    """Force a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def refresh(folder: Path) -> None:
    """Before reading what another node has just put in `folder`.

    NFS remembers what each name stood for, and that it was absent, until its folder is listed.
    """
    for path in (*reversed(folder.absolute().parents), folder):
        with suppress(PermissionError), os.scandir(path) as entries:
            next(entries, None)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name that becomes `path` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def keep_aside(path: Path) -> Path:
    """Give a file that is in the way a name that nothing else has."""
    names = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def require_replaceable(path: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """A command's output may take the place of nothing, of an empty file, or of an earlier one of its `kind`."""
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_file() or (path.stat().st_size and not is_ours(path)):
        what = "a link" if path.is_symlink() else f"not {kind}"
        raise TaxoscopeError(f"{path} exists and is {what}, so it is left alone. Choose another name, or remove it.")


def find_shared(folder: Path, name: str) -> Path | None:
    """For `folder` in a run or in one of its `rounds/N`."""
    places = (place / SHARED / name for place in (folder, *folder.parents[:3]))
    return next(filter(Path.is_file, places), None)


def require_utf8(path: Path) -> None:
    """Safetensors and MLflow take a path as text."""
    try:
        str(path.resolve()).encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path.resolve()).decode(errors="backslashreplace")
        raise TaxoscopeError(f"The path {shown} is not UTF-8 text. Rename that folder, or use another.") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n")


def parse_json(text: str | bytes, name: object, newest_format: int | None = None, remedy: str = "Restore it.") -> dict[str, Any]:
    """Parse a stored object. With `newest_format`, refuse what a later release wrote."""
    try:
        content = json.loads(text)
        version = int(content["format"]) if newest_format else 0
        found = {**content}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise TaxoscopeError(f"{name} is damaged or is not Taxoscope's ({error}). {remedy}") from None
    if newest_format and version > newest_format:
        raise NewerFormat(
            f"{name} has format {version}, and this Taxoscope reads up to {newest_format}. Upgrade Taxoscope."
        )
    return found


def read_checked(
    path: Path, shape: "type[BaseModel]", newest_format: int | None = None, remedy: str = "Restore it."
) -> dict[str, Any]:
    """A stored object, which must have at least the fields of `shape`."""
    from pydantic import ValidationError  # `make gpu-check` uses this module before it has installed Pydantic

    content = parse_json(path.read_bytes(), path, newest_format, remedy)
    try:
        shape.model_validate(content)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise TaxoscopeError(f"{path} is damaged at {place!r}, or is not Taxoscope's. {remedy}") from None
    return content


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def usual_permissions(path: Path) -> Iterator[Path]:
    """For safetensors, whose files only their owner could read otherwise."""
    path.touch()
    mode = path.stat().st_mode
    yield path
    path.chmod(mode)


def cache_folder(lasting: bool = False) -> Path:
    """Return the cache's folder, by default on this node or, for what is `lasting`, in the user's home.

    The node's takes the place of one that cannot be created. A read-only one is returned only if it is `lasting`.
    """
    local = Path(tempfile.gettempdir(), f"taxoscope-{os.getuid()}")
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("TAXOSCOPE_CACHE") or (Path.home() / ".cache/taxoscope" if lasting else local))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if lasting or os.access(folder, os.W_OK):
            return folder
    with suppress(OSError):
        local.mkdir(0o700, exist_ok=True)
    return local


def cache_limit(default_gb: float) -> int:
    """Return a cache's size limit in bytes."""
    try:
        return int(float(os.environ.get("TAXOSCOPE_CACHE_GB") or default_gb) * 2**30)
    except (ValueError, OverflowError):
        raise TaxoscopeError("TAXOSCOPE_CACHE_GB is not a number. Set it to a size such as 50.") from None
