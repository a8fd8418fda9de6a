"""Folders of images, labelled by their sub-folders."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Literal

from ...console import warn
from ...errors import TaxoscopeError, some
from .companions import Companions
from .images import is_image_name
from .source import Item, Source
from .tables import tidy
from .vocabulary import is_system_folder, is_wrapper, means_unlabelled, says_unsorted, split_of

Purpose = Literal["pack", "discover", "predict"]
Parts = tuple[str, ...]  # of a path within the folder
_DATE_OR_CARD = re.compile(r"[\W\d_]+|DCIM|\d{3}[A-Z_\d]{5}")  # sub-folders that name no class


def _subfolders(folder: str | Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if os.path.isdir(entry))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or is_system_folder(name)


def _has_classes(folder: Path) -> bool:
    return any(not _is_hidden(name) and not means_unlabelled(name) for name in _subfolders(folder))


def _walk(folder: str, parts: Parts, above: frozenset[str], passed_over: set[str]) -> Iterator[tuple[Parts, str]]:
    """Every file's name parts and location. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if any(Path(visited).is_relative_to(real) for visited in above):
        return
    try:
        names, folders = sorted(os.listdir(folder)), set(_subfolders(folder))
    except OSError as error:
        raise TaxoscopeError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    for name in names:
        if name not in folders:
            yield (*parts, name), os.path.join(folder, name)
        elif not _is_hidden(name):
            yield from _walk(os.path.join(folder, name), (*parts, name), above | {real}, passed_over)
        elif is_system_folder(name):
            passed_over.add(name)


def _split_folders(top: Path, purpose: Purpose, parts: Parts) -> dict[str, str]:
    """Folder name to split, if a folder is laid out so. `test` is preferred to `val` if it has classes."""
    root = top.joinpath(*parts)
    names = [name for name in _subfolders(root) if not _is_hidden(name)]
    splits = {name: split for name in names if (split := split_of(name))}
    others = [name for name in names if name not in splits and not means_unlabelled(name)]
    signs = "test" in splits.values(), not others, any(_subfolders(root / name) for name in splits)
    if "train" not in splits.values() or sum(signs) < 2:
        return {}  # "train" is also the name of a class in CIFAR-100
    spare = sorted(
        (name for name in splits if splits[name] == "test"),
        key=lambda name: (not _has_classes(root / name), name.casefold()),
    )[1:]
    if purpose == "discover":  # unsorted photos are what it is for, while ImageNet's would only swell the shards
        spare = [name for name in spare if _has_classes(root / name)]
    return {name: split for name, split in splits.items() if name not in spare}


def _other_level(held: Counter[tuple[int, Parts]]) -> str:
    """`held` counts labelled images by their class's depth and their folder. Says if the classes may lie deeper."""
    classes = {folder[depth - 1] for depth, folder in held}
    for deeper in range(1, 5):
        below = [(folder, depth + deeper) for depth, folder in held if len(folder) >= depth + deeper]
        if 2 * sum(held[level - deeper, folder] for folder, level in below) <= held.total():
            break
        places = {folder[level - deeper - 1 : level] for folder, level in below}
        names = {place[-1] for place in places if not is_wrapper(place[-1])}
        dates = all(map(_DATE_OR_CARD.fullmatch, names))
        wrapped = all(map(is_wrapper, classes)) and not (dates and all(map(means_unlabelled, classes)))
        wrapped |= len(classes) == 1 and not dates
        shared = len(names) < len(places) and not dates
        if len(names) > 1 and (wrapped or shared):
            level = below[0][1]
            return (
                f"The folders {some(sorted(classes), 3)} hold folders such as {some(sorted(names), 3)}. If those are "
                f"the classes, give --label-level {level}. If they are not, give --label-level {level - deeper}."
            )
    return ""


def read_folder(root: Path, source: Source, purpose: Purpose = "pack", level: int | None = None) -> None:
    """`level` is the depth of the folders that name classes. By default they are at the top, or within the splits."""
    splits_in, outside = cache(partial(_split_folders, root, purpose)), set[Parts]()

    @cache
    def sort(folder: Parts) -> tuple[str, int] | None:
        """The split of a folder's images and the depth of their class, or None if they are in no split."""
        for depth, name in enumerate(folder[: max(1, (level or 1) - 1)]):
            if name in (splits := splits_in(folder[:depth])):
                return splits[name], max(level or 1, depth + 2)
            if splits and not means_unlabelled(name):
                outside.add(folder[: depth + 1])
                return None
        return "train", level or 1

    held, is_companion = Counter[tuple[int, Parts]](), Companions(str(root))
    for parts, file in _walk(str(root), (), frozenset(), source.passed_over):
        if not is_image_name(parts[-1]):
            source.ignore(parts[-1])
        elif is_companion(parts) and not any(map(source.keeps, parts[:-1])):
            source.companions.append("/".join(parts))
        elif place := ("train", 1) if purpose == "predict" else sort(parts[:-1]):
            (split, depth), folder = place, parts[:-1]
            # A folder such as `images` is no class, but unlike `unlabelled` it may hold some.
            sorted_ = len(folder) >= depth and not any(
                says_unsorted(n) and source.no_class(tidy(n)) for n in folder[:depth]
            )
            labelled = sorted_ and not source.no_class(tidy(folder[depth - 1]))
            source.add(Item("/".join(parts), file), tidy(folder[depth - 1]) if labelled else None, split)
            if sorted_:
                held[depth, folder] += 1
    for parent in sorted({folder[:-1] for folder in outside}):
        left_out = some(sorted(folder[-1] for folder in outside if folder[:-1] == parent))
        warn(
            f"{root.joinpath(*parent)}: taking {some(sorted(splits_in(parent)))} as splits, and leaving out {left_out}."
        )
    if level and source and not held:
        raise TaxoscopeError(f"No image in {root} is in a class folder at --label-level {level}. Give a lower level.")
    source.layout_doubt = "" if level else _other_level(held)
