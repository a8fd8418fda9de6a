"""Which photo a row of an earlier table meant. Photos are told apart by content, since paths change and recur."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..data.shards import Shards
from ..data.shards.manifest import digest
from ..data.shards.pool import Pool
from ..data.sources.content import content_key
from ..data.sources.images import Unreadable, standardise, stored_side
from ..data.sources.labels import Finder, plain_path
from ..data.sources.source import Source
from ..records.run import Run
from ..storage import write_json
from .contents import CONTENTS, Photo, stored_contents


class Photos:
    """Those that a new round is given."""

    def __init__(self, source: Source, root: Path, pool: Pool) -> None:
        self.source, self.find, self._digests = source, Finder(source, root), dict[tuple[int, int], int]()
        self.contents = [content_key(hashes.content) if hashes else "unreadable" for hashes in pool.hashes]
        self._copies = defaultdict(list)
        for image, content in enumerate(self.contents):
            self._copies[content].append(image)
        self.labels: list[str] = []

    def note_labels(self) -> None:
        """Call this once the folders or the table have labelled them."""
        names = [*self.source.names, ""]
        self.labels = [names[label] for label in self.source.labels]

    def copies(self, content: str) -> list[int]:
        return self._copies.get(content, [])

    def _photo(self, image: int) -> Photo:
        return Photo(self.contents[image], self.labels[image] if self.labels else "")

    def at(self, path: str) -> Photo | None:
        found = self.find(path)
        return self._photo(found[0]) if len(found) == 1 else None

    def digest(self, image: int, side: int) -> int:
        """As shards have it, if packed at `side`."""
        if (image, side) not in self._digests:
            self._digests[image, side] = 0
            with suppress(Unreadable):
                self._digests[image, side] = digest(standardise(self.source.item(image).read, side)[0])
        return self._digests[image, side]

    def by_digest(self, mark: str, candidates: Iterable[int]) -> Photo:
        """`mark` is `dSIDE-DIGEST`. It stands for the content of a photo of release 1 until that is found."""
        side, wanted = map(int, mark[1:].split("-"))
        for image in candidates:
            if self.digest(image, side) == wanted:
                return self._photo(image)
        return Photo(mark, "")

    def store(self, folder: Path, label_level: int | None) -> None:
        photos = zip(map(plain_path, self.source.paths()), zip(self.contents, self.labels, strict=True), strict=True)
        write_json(folder / CONTENTS, {"format": 1, "label_level": label_level, "photos": dict(photos)})


class Past:
    """An earlier round's photos. Release 1 noted no contents, so there they are found by their shards' digests."""

    def __init__(self, run: Run, now: Photos) -> None:
        self.run, self._now = run, now

    @cached_property
    def _photos(self) -> dict[str, Photo] | None:
        return contents.photos if (contents := stored_contents(self.run)) else None

    @cached_property
    def _digests(self) -> dict[str, int] | None:
        if not (self.run.started and self.run.photos.exists()):
            return None
        shards = Shards(str(self.run.photos))
        return dict(zip(map(plain_path, shards.paths()), shards.index["digest"].tolist(), strict=True))

    @cached_property
    def _side(self) -> int:
        return stored_side(self.run.config().model.image_size)

    def has(self, path: str) -> bool:
        return path in (self._photos or self._digests or ())

    def photo(self, path: str) -> Photo | None:
        now = self._now
        if self._photos is not None:
            return self._photos.get(path)
        if self._digests is None:  # it read shards where they lay, whose paths do not change
            return now.at(path)
        if path not in self._digests:
            return None
        return now.by_digest(f"d{self._side}-{self._digests[path]}", (*now.find(path), *range(len(now.contents))))

    @cached_property
    def _paths(self) -> dict[object, list[str]]:
        paths = defaultdict[object, list[str]](list)
        contents = {path: photo.content for path, photo in (self._photos or {}).items()}
        for path, content in (contents or self._digests or {}).items():
            paths[content].append(path)
        return paths

    def paths(self, images: list[int]) -> list[str]:
        """Where some of today's photos lay then."""
        now = self._now
        if self._photos is None and self._digests is None:
            return [plain_path(now.source.item(image).path) for image in images]
        marks = (now.contents[image] if self._photos else now.digest(image, self._side) for image in images)
        return [path for mark in marks for path in self._paths.get(mark, ())]

    @cached_property
    def renamed(self) -> dict[str, str]:
        """The classes whose folders have another name today."""
        now, became = self._now, defaultdict[str, list[str]](list)
        for photo in (self._photos or {}).values():
            became[photo.label] += [now.labels[image] for image in now.copies(photo.content)]
        gone = became.keys() - {*now.labels, ""}
        likeliest = {old: statistics.mode(became[old]) for old in gone if became[old]}
        return {old: new for old, new in likeliest.items() if new and new not in became}
