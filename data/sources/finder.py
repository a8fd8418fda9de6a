"""From a path as a table has it to the images on disk that it could mean."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from .images import is_image_name
from .source import Source
from .tables import tidy
from .vocabulary import split_of

# How far a table's paths may be from the images' own. One table is read at one of these, so that a row of a photo
# that is absent does not label its namesake in another folder.
AS_WRITTEN, BY_ITS_END, BY_ITS_NAME = LEEWAYS = range(3)
_RAW = (".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2")  # of which the images may be exports
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-[0-9a-f]{4}){0,3}(-[0-9a-f]{12})?[-_]")
# How an image's path may have been written. Each is tried before the next.
_EXACT, _ANY_CASE, _NO_SUFFIX, _NAME, _STEM = (
    str,
    str.casefold,
    lambda path: posixpath.splitext(path)[0].casefold(),
    lambda path: posixpath.basename(path).casefold(),
    lambda path: posixpath.splitext(posixpath.basename(path))[0].casefold(),
)


def plain_path(typed: str) -> str:
    return posixpath.normpath(tidy(typed).replace("\\", "/"))


def _parts(path: str) -> list[str]:
    """Return a path's folders and its file's stem, in lower case.

    A URL loses its query, unless that names the file. `0001` and `1.0` are `1`, as a table's numbers are.
    """
    path, _, query = unquote(path).replace("\\", "/").casefold().partition("?")
    *folders, name = (query.rpartition("=")[2] if is_image_name(query) and not is_image_name(path) else path).split("/")
    stem = name.rpartition(".")[0] if is_image_name(name) or name.endswith(_RAW) else name
    return [*folders, number[1] if (number := re.fullmatch(r"0*(\d+)(\.0)?", stem)) else stem]


def _bare_name(path: str) -> str:
    return _UPLOAD_PREFIX.sub("", _parts(path)[-1])


def _shared_end(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))


class Finder:
    """It keeps the hashes of the images' paths, and not the paths."""

    def __init__(self, source: Source, root: Path, table: Path | None = None) -> None:
        """Paths may also start from the folder of their `table`, as Hugging Face's do."""
        self._source, self._root = source, f"/{tidy(root.resolve().name)}/"
        self._prefixes = [f"{tidy(folder.as_posix())}/" for folder in (root.absolute(), root.resolve())]
        self._beside = tidy((table.parent if table else root).resolve().as_posix())
        self._beside_first = table is not None and table.stem == "metadata"
        self._split = split_of(re.sub("(?i)labels?|annotations?", "", table.stem)) if table else None
        self._tables: dict[Callable[[str], str], tuple[np.ndarray, np.ndarray]] = {}

    def _matches(self, spelled: str, spell: Callable[[str], str]) -> list[int]:
        if spell not in self._tables:
            hashes = np.fromiter((hash(spell(plain_path(path))) for path in self._source.paths()), np.int64)
            order = hashes.argsort()
            self._tables[spell] = hashes[order], order.astype(np.int32)
        (hashes, order), wanted = self._tables[spell], hash(spelled)
        return list(order[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")].tolist())

    def _as_written(self, path: str) -> list[int]:
        below = f"/{path}".partition(self._root)[2]  # It may be written from higher up, or on another computer.
        beside = posixpath.normpath(posixpath.join(self._beside, path)).removeprefix(self._prefixes[1])
        first = beside if self._beside_first else path
        forms = dict.fromkeys([first, path, *map(path.removeprefix, self._prefixes), below or path, beside])
        tries = [(form, spell) for spell in (_EXACT, _ANY_CASE) for form in forms]
        tries += [(path, _NAME)] * ("/" not in path) + [(form, _NO_SUFFIX) for form in forms]
        tries += [(path, _STEM)] * ("/" not in path)
        found = (self._matches(form if spell is _EXACT else form.casefold(), spell) for form, spell in tries)
        if len(images := next(filter(None, found), [])) > 1 and self._split:  # `train.csv` is about `train/1.jpg`.
            return [n for n in images if self._split in map(split_of, self._source.item(n).path.split("/"))] or images
        return images

    def may_name_one(self, typed: str) -> bool:
        """Return whether any image has this file's name, which is quick to tell."""
        return bool(typed and self._matches(_bare_name(plain_path(typed)), _bare_name))

    def __call__(self, typed: str, leeway: int = AS_WRITTEN) -> list[int]:
        path = plain_path(typed)
        if (found := self._as_written(path)) or leeway == AS_WRITTEN:
            return found
        parts, shared = _parts(path), dict[int, int]()
        for image in self._matches(_bare_name(path), _bare_name):
            own = _parts(plain_path(self._source.item(image).path))
            if leeway == BY_ITS_NAME or _UPLOAD_PREFIX.match(parts[-1]):  # An upload has lost its folders.
                shared[image] = 2 * _shared_end(parts[:-1], own[:-1]) + (parts[-1] == own[-1])
            elif (count := _shared_end(parts, own)) == min(len(parts), len(own)):
                shared[image] = count
        return [image for image, count in shared.items() if count == max(shared.values())]
