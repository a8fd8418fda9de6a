"""From a folder, a glob or a brace range to the tars or Parquet files that it names."""

import glob
import os
import re
from pathlib import Path

from braceexpand import braceexpand

from ...errors import TaxoscopeError
from ...urls import is_url, without_secrets
from .vocabulary import SPLIT_NAMES, is_system_folder

_TAR = re.compile(r"[^.].*\.(tar(\.(gz|bz2|xz))?|tgz)", re.IGNORECASE)
_PARQUET = re.compile(r"[^.].*\.parquet", re.IGNORECASE)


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


def _within(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [os.path.abspath(path)]
    found = []
    for parent, folders, names in os.walk(os.path.abspath(path)):
        folders[:] = [name for name in folders if not (name.startswith(".") or is_system_folder(name))]
        found += [Path(parent, name) for name in names if _TAR.fullmatch(name) or _PARQUET.fullmatch(name)]
    return list(map(str, sorted(found)))


def find_archives(pattern: str) -> list[str]:
    """Return the tars that `pattern` names or, if there are none, the Parquet files.

    Beside tars, Parquet files only describe them, as img2dataset's do.
    """
    if not is_url(pattern) and os.path.exists(pattern):
        found = _within(pattern)
    else:
        try:
            found = list(braceexpand(pattern))
        except ValueError:
            raise TaxoscopeError(f"{shown(pattern)} has a brace without its partner. Write x-{{00..09}}.tar.") from None
        if not is_url(pattern):
            matches = (sorted(glob.glob(name)) or [name] * (os.path.exists(name) or "*" not in name) for name in found)
            found = [file for paths in matches for path in paths for file in _within(path)]
    found = list(dict.fromkeys(found))
    return [name for name in found if _TAR.fullmatch(file_name(name))] or list(filter(is_parquet, found))


def _split(location: str) -> str:
    *_, folder, name = shown(location).casefold().split("/")
    return next((SPLIT_NAMES[word] for word in [*re.findall("[a-z]+", name), folder] if word in SPLIT_NAMES), "train")


def splits_of(locations: list[str]) -> list[str]:
    """A file with `test` or `val` in its name or its folder's is test data, if others are not."""
    splits = list(map(_split, locations))
    return splits if "train" in splits else ["train"] * len(splits)
