"""Folders of images, labelled by their sub-folders or by a table."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from ..console import warn
from ..errors import TaxoscopeError, some
from .images import SUFFIXES
from .source import SPLIT_NAMES, Item, Source
from .tables import read_table, tidy

_UNLABELLED = ("unlabelled", "unlabeled")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def _walk(folder: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Every file's name parts and location. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise TaxoscopeError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if not os.path.isdir(entry):
            yield (*parts, entry.name), entry.path
        elif not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS:
            yield from _walk(entry.path, (*parts, entry.name), above | {real})


def _split_folders(root: Path) -> dict[str, str]:
    """Folder name to split, if `root` is laid out so. `test` is preferred to `val` if it is sorted into classes."""
    names = [path.name for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")]
    splits = {name: SPLIT_NAMES[name.casefold()] for name in names if name.casefold() in SPLIT_NAMES}
    alone = names == list(splits) and any(path.is_dir() for name in names for path in (root / name).iterdir())
    if "train" not in splits.values() or not ("test" in splits.values() or alone):
        return {}  # "train" is also the name of a class in CIFAR-100
    held_out = sorted(
        (name for name in splits if splits[name] == "test"),
        key=lambda name: (not any(path.is_dir() for path in (root / name).iterdir()), name.casefold()),
    )
    return {name: split for name, split in splits.items() if name not in held_out[1:]}


def read_folder(root: Path) -> Source:
    source, splits, outside = Source(), _split_folders(root), set()
    for parts, file in _walk(str(root), (), frozenset()):
        if parts[-1].startswith(".") or parts[-1].rpartition(".")[2].casefold() not in SUFFIXES:
            source.ignored += 1
            continue
        split, inner = "train", parts
        if parts[0] in splits:
            split, inner = splits[parts[0]], parts[1:]
        elif splits and len(parts) > 1 and parts[0].casefold() not in _UNLABELLED:
            outside.add(parts[0])
            continue
        labelled = len(inner) > 1 and tidy(inner[0]).casefold() not in _UNLABELLED
        source.items.append(Item("/".join(parts), tidy(inner[0]) if labelled else None, split, file))
    if outside:
        warn(f"{root}: packing {some(sorted(splits))} as splits, and leaving out {some(sorted(outside))}.")
    return source


def relabel(source: Source, table: Path, root: Path) -> None:
    """Replace every label by the table's. Images that it does not mention are unlabelled."""
    paths = {tidy(item.path) for item in source.items}
    prefixes = ("", f"{root.absolute().as_posix()}/", f"{root.absolute().name}/")
    labels: dict[str, tuple[int, str]] = {}
    unmatched = []
    for line, (typed, label) in read_table(table, ("path", "label")):
        path = posixpath.normpath(typed.replace("\\", "/"))
        match = next((short for prefix in prefixes if (short := path.removeprefix(prefix)) in paths), None)
        if match is None:
            unmatched.append(f"line {line}: {typed}")
            continue
        label = "" if label.casefold() in _UNLABELLED else label
        first, earlier = labels.setdefault(match, (line, label))
        if earlier != label:
            raise TaxoscopeError(
                f"{table}: {typed!r} is {earlier!r} on line {first} and {label!r} on line {line}. Keep one."
            )
    if not labels:
        raise TaxoscopeError(
            f"No path in {table} matches an image in {root}. Write paths like {source.items[0].path!r}."
        )
    if unmatched:
        warn(f"{len(unmatched):,} rows of {table} match no image: {some(unmatched)}.")
    source.classes = ()
    source.items = [item._replace(label=labels.get(tidy(item.path), (0, ""))[1] or None) for item in source.items]
