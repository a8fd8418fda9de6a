"""What every kind of input is reduced to before it is packed or predicted."""

import json
import os
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import some
from ..ids import UNLABELLED
from .depth import Levels
from .tables import tidy
from .vocabulary import means_unlabelled


class Item(NamedTuple):
    """One encoded image: `size` bytes at `offset` in `file`, or the whole file."""

    path: str  # as the user knows it
    file: str
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        with open(self.file, "rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def _legible(name: str) -> str:
    """A file name need not be UTF-8. Its other bytes are spelled out."""
    return name.encode(errors="backslashreplace").decode()


class Source:
    """Images in the order found. The items lie in a scratch file, so that memory holds 13 bytes of each."""

    def __init__(self, scratch: Path, keep: Collection[str] = ()) -> None:
        """The names in `keep` are classes, whatever they would otherwise mean."""
        self.scratch, self._keep = scratch, {tidy(name).casefold() for name in keep}
        self._listing, self._spool = (scratch / "listing").open("w+b"), (scratch / "spool").open("wb")
        self._ends, self._labels, self._held_out = array("q", [0]), array("i"), array("b")
        self.names: dict[str, int] = {}  # the number of each label
        self.order: Sequence[str] = ()  # of the classes, where a data set has its own
        self.edges: Sequence[tuple[str, str]] = ()  # of the tree that it came with
        self.ignored = Counter[str]()  # files that are not images, by suffix
        self.passed_over: set[str] = set()  # bins, snapshots and the like
        self.companions: list[str] = []  # masks and the like, which are left out
        self.extent: Levels = {}  # of the deep images in its tars
        self.levels: Levels = {}  # by which its deep images are, or have been, brought to eight bits
        self.unlabelled_as: set[str] = set()  # the names that were taken to mean no label
        self.layout_doubt = ""  # says why the classes may lie at another level of folders
        self.problems: dict[int, str] = {}  # by image, what is already known to be wrong with it
        self.containers: dict[int, str] = {}  # tars and Parquet files, in order, by the number of their first image

    def __len__(self) -> int:
        return len(self._labels)

    def close(self) -> None:
        self._listing.close()
        self._spool.close()

    def number(self, label: str | None) -> int:
        return self.names.setdefault(_legible(label), len(self.names)) if label else UNLABELLED

    def keeps(self, name: str) -> bool:
        return tidy(name).casefold() in self._keep

    def no_class(self, name: str, note: bool = True) -> bool:
        """Return whether a folder's name or a stored label stands for no label."""
        found = (
            name not in self.names and (name in self.unlabelled_as or means_unlabelled(name)) and not self.keeps(name)
        )
        if found and note:
            self.unlabelled_as.add(name)
        return found

    def add(self, item: Item, label: str | None, split: str) -> None:
        self._ends.append(self._ends[-1] + self._listing.write(json.dumps(item).encode() + b"\n"))
        self._labels.append(self.number(label))
        self._held_out.append(split == "test")

    def ignore(self, name: str) -> None:
        kind = "hidden" if name.startswith(".") else os.path.splitext(name)[1].casefold()
        self.ignored[kind or "no suffix"] += 1

    def spool(self, content: bytes, path: str, label: str | None, split: str) -> None:
        """Add an image that has no file of its own."""
        self.add(Item(path, self._spool.name, self._spool.tell(), len(content)), label, split)
        self._spool.write(content)

    @property
    def labels(self) -> NDArray[np.int32]:
        """A view, which may be written to."""
        return np.frombuffer(self._labels, np.int32)

    @property
    def held_out(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._held_out, np.bool_)

    def item(self, number: int) -> Item:
        self._listing.flush()
        self._spool.flush()
        start, end = self._ends[number : number + 2]
        path, *place = json.loads(os.pread(self._listing.fileno(), end - start, start))
        return Item(_legible(path), *place)

    def container_of(self, image: int) -> str | None:
        firsts = list(self.containers)
        return self.containers[firsts[bisect_right(firsts, image) - 1]] if firsts else None

    def paths(self) -> Iterator[str]:
        return (self.item(number).path for number in range(len(self)))

    def preview(self, wanted: NDArray[np.bool_]) -> str:
        """Return a dry run's last line."""
        test = int((self.held_out & wanted).sum())
        counts = f"{int(wanted.sum()) - test:,} training and {test:,} test images"
        return f"This would read {counts}. Nothing was written.{self.note()}"

    def note(self) -> str:
        kinds = some([suffix for suffix, _ in self.ignored.most_common()])
        files = f" Ignored {self.ignored.total():,} files that are not images: {kinds}." if self.ignored else ""
        files += f" Left out {len(self.companions):,} masks and the like: {some(self.companions)}." * bool(
            self.companions
        )
        return files + (
            f" Passed over the programs' own folders {some(sorted(self.passed_over))}." * bool(self.passed_over)
        )
