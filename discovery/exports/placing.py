"""Bringing a folder up to date with an export. A ledger in it tells our unchanged files from all others."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import BaseModel

from ...console import progress, warn
from ...data.sources.content import content_hash, content_key
from ...errors import TaxoscopeError, some
from ...storage import checksum, keep_aside, read_checked, write_json

LEDGER = ".taxoscope-export.json"
LISTED = 20  # names in a warning


class _Ledger(BaseModel):
    format: int = 1
    kind: str
    files: dict[str, list[str]]  # by path: its mark. While an export is under way, the old one and the new.


class Entry(NamedTuple):
    """A file to be made. A mark is `link:TARGET`, `copy:SHA256` or `text:SHA256`."""

    mark: str
    source: Path | bytes

    @classmethod
    def text(cls, text: str) -> "Entry":
        return cls(f"text:{hashlib.sha256(content := text.encode()).hexdigest()}", content)

    @classmethod
    def photo(cls, file: Path, sha256: str, copy: bool) -> "Entry":
        return cls(f"copy:{sha256}" if copy else f"link:{file}", file)

    def write(self, path: Path) -> None:
        """Not through `replacing`, whose scratch name is too long for the longest names."""
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
        try:
            if isinstance(self.source, bytes):
                scratch.write_bytes(self.source)
            elif self.mark.startswith("copy:"):
                shutil.copyfile(self.source, scratch)
                with suppress(OSError):
                    os.utime(scratch, ns=((status := self.source.stat()).st_atime_ns, status.st_mtime_ns))
            else:
                _link(scratch, self.source)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def _link(path: Path, target: Path) -> None:
    try:
        path.symlink_to(target)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise TaxoscopeError(f"{path.parent} is on a disk that has no links. Add --copy.") from None
        raise


def stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _mark(path: Path, kind: str) -> str | None:
    if path.is_symlink():
        return f"link:{os.readlink(path)}"
    return f"{kind}:{checksum(path)}" if path.is_file() else None


def _content(path: Path) -> str:
    return content_key(content_hash(path.read_bytes()))


def _own_mark(path: Path, marks: list[str]) -> str | None:
    """The file's, if it is as an export left it."""
    return next((mark for mark in marks if _mark(path, mark.partition(":")[0]) == mark), None)


def _earlier(out: Path, kind: str, shared: bool) -> dict[str, list[str]]:
    if os.path.lexists(out) and not out.is_dir():
        raise TaxoscopeError(f"{out} is not a folder, and --format {kind} writes one. Choose another name.")
    if not (out / LEDGER).exists():
        if not shared and out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise TaxoscopeError(f"{out} has other files in it, so it is left alone. Choose a new folder.")
        return {}
    ledger = _Ledger(**read_checked(out / LEDGER, _Ledger, 1, "Restore it, or choose a new folder."))
    if ledger.kind != kind:
        raise TaxoscopeError(f"{out} holds an export with --format {ledger.kind}. Choose a new folder.")
    return {name: marks for name, marks in ledger.files.items() if stays_inside(name)}


def _require_real_folders(out: Path, names: Collection[str]) -> None:
    for path in sorted({out / folder for name in names for folder in PurePosixPath(name).parents[:-1]}):
        if path.is_symlink() or path.is_file():
            raise TaxoscopeError(f"{path} is a link or a file, where the export has a folder. Move it away.")


def _moved(out: Path, entries: Mapping[str, Entry], ours: Collection[str]) -> set[str]:
    """The entries whose photo someone has put elsewhere in the folder."""
    paths = (Path(folder, name) for folder, _, names in os.walk(out) for name in names if not name.startswith("."))
    strays = {_mark(path, "copy") for path in paths if path.relative_to(out).as_posix() not in ours}
    return {name for name, entry in entries.items() if name not in ours and entry.mark in strays}


def _remove(out: Path, name: str) -> None:
    (out / name).unlink()
    with suppress(OSError):  # a folder goes once it is empty
        for folder in PurePosixPath(name).parents[:-1]:
            (out / folder).rmdir()


def place(out: Path, kind: str, entries: Mapping[str, Entry], originals: Collection[str], shared: bool = False) -> None:
    """Make `entries` in `out`, and remove what an earlier export made beyond them.

    A copy goes only if its content is among the `originals`. A `shared` folder may be the user's own.
    """
    earlier = _earlier(out, kind, shared)
    if not shared:
        _require_real_folders(out, [*entries, *earlier])
    ours = {name: mark for name, marks in earlier.items() if (mark := _own_mark(out / name, marks))}
    going = (name for name, mark in ours.items() if name not in entries or entries[name].mark != mark)
    last = {name for name in going if ours[name].startswith("copy:") and _content(out / name) not in originals}
    for name in last & entries.keys():
        aside = keep_aside(out / name).relative_to(out).as_posix()
        ours[aside], last = ours.pop(name), last - {name} | {aside}
    foreign = {name for name in (*entries, *earlier) if name not in ours and os.path.lexists(out / name)}
    moved = set() if shared else _moved(out, entries, ours) - foreign
    wanted = {name: entry for name, entry in entries.items() if name not in foreign and name not in moved}

    def note(*stages: Mapping[str, str]) -> None:
        names = sorted({name for stage in stages for name in stage})
        files = {name: [stage[name] for stage in stages if name in stage] for name in names}
        write_json(out / LEDGER, {"format": 1, "kind": kind, "files": files})

    out.mkdir(parents=True, exist_ok=True)
    marks = {name: entry.mark for name, entry in wanted.items()} | {name: ours[name] for name in last}
    note(ours, marks)  # first, so that an export that is cut short can be completed
    for name in ours.keys() - marks.keys():
        _remove(out, name)
    with progress("exporting", len(wanted)) as show:
        for done, (name, entry) in enumerate(wanted.items(), 1):
            if ours.get(name) != entry.mark:
                entry.write(out / name)
            show(done, "")
    note(marks)
    for names, reason in (
        (foreign, "are not Taxoscope's or have been edited, so they are left alone and lack this export's answers"),
        (moved, "have been moved or renamed, so they are not made again"),
        (last, "are kept from an earlier export, since their originals are missing or have changed"),
    ):
        if names:
            warn(
                f"{len(names):,} files in {out} {reason}: {some(sorted(names), LISTED)}. "
                "A new folder gets a clean export."
            )
