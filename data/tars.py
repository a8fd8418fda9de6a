"""Other people's WebDataset tars. Members are read as bytes and never decoded by name, so never unpickled."""

import glob
import json
import re
import tarfile
from pathlib import Path
from typing import Any

import webdataset
from braceexpand import braceexpand
from webdataset.tariterators import group_by_keys, tar_file_expander

from ..console import progress
from ..errors import TaxoscopeError
from .images import SUFFIXES
from .source import SPLIT_NAMES, Source
from .tables import tidy

_TAR = re.compile(r"[^.].*\.(tar|tar\.gz|tgz)", re.IGNORECASE)


def find_tars(pattern: str) -> list[Path]:
    """The tars in a folder, or those that match a name, a glob or a range such as `x-{00..09}.tar`."""
    if Path(pattern).exists():
        paths = sorted(Path(pattern).rglob("*")) if Path(pattern).is_dir() else [Path(pattern)]
    else:
        try:
            names = braceexpand(pattern)
        except ValueError:
            raise TaxoscopeError(f"{pattern} has a brace without its partner. Write x-{{00..09}}.tar.") from None
        paths = [Path(path) for name in names for path in sorted(glob.glob(name)) or [name]]
    return [path for path in paths if _TAR.fullmatch(path.name)]


def _key_and_suffix(name: str) -> tuple[str | None, str]:
    """Split at the last dot. WebDataset's first dot would merge `img.v0.jpg` and `img.v1.jpg`."""
    key, _, suffix = name.rpartition(".")
    return (key if key and not Path(name).name.startswith(".") else None), suffix


def _label(sample: dict[str, Any]) -> str | None:
    notes = json.loads(sample.get("json", "{}"))
    named = notes.get("label") if isinstance(notes, dict) else None
    label = named if isinstance(named, str) or "cls" not in sample else sample["cls"].decode()
    return None if label is None or tidy(str(label)) in ("", "-1") else tidy(str(label))


def _split(tar: Path) -> str:
    words = [*re.findall("[a-z]+", tar.name.casefold()), tar.parent.name.casefold()]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")


def _read_tar(tar: Path, split: str, source: Source) -> None:
    with tar.open("rb") as stream:
        if tar.suffix.casefold() == ".tar":  # one cut between two members would end early, in silence
            stream.seek(max(0, tar.stat().st_size - 1024))
            if stream.read() != bytes(1024):
                raise tarfile.ReadError("it is cut short")
            stream.seek(0)
        members = tar_file_expander([{"url": str(tar), "stream": stream}])
        for sample in group_by_keys(members, keys=_key_and_suffix):
            suffix = next((suffix for suffix in sample if suffix in SUFFIXES), None)
            if suffix is None:
                source.ignored += 1
            else:
                source.spool(sample[suffix], f"{sample['__key__']}.{suffix}", _label(sample), split)


def read_tars(tars: list[Path], source: Source) -> None:
    """A tar with `test` or `val` in its name or its folder's is test data, if others are not."""
    webdataset.utils.enforce_security = True
    two_splits = len({_split(tar) for tar in tars}) == 2
    with progress("Reading tars", len(tars)) as show:
        for done, tar in enumerate(tars, 1):
            try:
                _read_tar(tar, _split(tar) if two_splits else "train", source)
            except (tarfile.TarError, ValueError, EOFError, FileNotFoundError, PermissionError) as error:
                reason = str(error).partition(" @ ")[0]
                raise TaxoscopeError(f"Cannot read {tar}: {reason}. Fetch it again.") from None
            show(done, "")
