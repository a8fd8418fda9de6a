"""From a folder, a glob or a brace range to the tars or Parquet files that it names."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path

from braceexpand import braceexpand

from ...errors import TaxoscopeError
from ...urls import is_url, without_secrets
from .vocabulary import SPLIT_NAMES, is_system_folder

_TAR = re.compile(r"[^.].*\.(tar(\.(gz|bz2|xz))?|tgz)", re.IGNORECASE)
_PARQUET = re.compile(r"[^.].*\.parquet", re.IGNORECASE)
NAME_THE_FILES = "For other people's tars, name the files, as in URL/train-{000000..000009}.tar."


def shown(location: str) -> str:
    """Return a path or a URL as it may be printed and stored."""
    return without_secrets(location) if is_url(location) else location


def file_name(location: str) -> str:
    return shown(location).rpartition("/")[2]


def is_parquet(location: str) -> bool:
    return _PARQUET.fullmatch(file_name(location)) is not None


def absolute(pattern: str) -> str:
    """Return a pattern that names the same files from any working folder, without its secrets."""
    if is_url(pattern) or os.path.exists(pattern):
        return shown(pattern) if is_url(pattern) else os.path.abspath(pattern)
    return os.path.join(glob.escape(os.getcwd()), pattern)


def _refuse_unlisted(error: OSError) -> None:
    raise TaxoscopeError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or name the files to use.")


def _within(path: str) -> list[str]:
    """Follow links, and enter each folder once."""
    if not os.path.isdir(path):
        return [os.path.abspath(path)]
    found, entered = [], {os.path.realpath(path)}
    for parent, folders, names in os.walk(os.path.abspath(path), onerror=_refuse_unlisted, followlinks=True):
        visible = [Path(parent, name) for name in folders if not (name.startswith(".") or is_system_folder(name))]
        folders.clear()
        for folder in sorted(visible, key=lambda folder: (folder.is_symlink(), folder)):
            if (real := os.path.realpath(folder)) not in entered:
                entered.add(real)
                folders.append(folder.name)
        found += [Path(parent, name) for name in names if _TAR.fullmatch(name) or _PARQUET.fullmatch(name)]
    return list(map(str, sorted(found)))


def _matches(name: str) -> list[str]:
    """A plain name that matches nothing is kept, so that the missing file is reported."""
    return sorted(glob.glob(name, recursive=True)) or [name] * (os.path.exists(name) or "*" not in name)


def find_archives(pattern: str) -> list[str]:
    """Return the tars that `pattern` names or, if there are none, the Parquet files.

    Beside tars, Parquet files only describe them, as img2dataset's do.
    """
    if is_url(pattern) and "*" in shown(pattern):
        raise TaxoscopeError(f"{shown(pattern)} has a *, and a URL cannot be listed. {NAME_THE_FILES}")
    if not is_url(pattern) and os.path.exists(pattern):
        found = _within(pattern)
    else:
        try:
            found = list(braceexpand(pattern))
        except ValueError:
            raise TaxoscopeError(f"{shown(pattern)} has a brace without its partner. Write x-{{00..09}}.tar.") from None
        if not is_url(pattern):
            found = [file for name in found for path in _matches(name) for file in _within(path)]
    found = list(dict.fromkeys(found))
    return [name for name in found if _TAR.fullmatch(file_name(name))] or list(filter(is_parquet, found))


def _split(folders: list[str], name: str) -> str:
    words = re.findall("[a-z]+", "/".join([name, *folders]))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")


def splits_of(locations: list[str]) -> list[str]:
    """A file is test data if others are not, and the first word in its name or folders that names a split says so.

    Folders count from the outermost. Those that hold all of the files say nothing of any one.
    """
    paths = [shown(location).casefold().split("/") for location in locations]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    common = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    splits = [_split(path[common:-1], path[-1]) for path in paths]
    return splits if "train" in splits else ["train"] * len(splits)
