"""What every kind of input is reduced to before it is packed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

SPLIT_NAMES = {"train": "train", "test": "test", "val": "test", "valid": "test", "validation": "test"}


class Item(NamedTuple):
    """One encoded image: `size` bytes at `offset` in `file`, or the whole file."""

    path: str  # as the user knows it
    label: str | None
    split: str
    file: str
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        with open(self.file, "rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


@dataclass
class Source:
    items: list[Item] = field(default_factory=list)
    classes: Sequence[str] = ()  # in the data set's own order, where it has one
    ignored: int = 0  # files that are not images

    def spool(self, scratch: BinaryIO, content: bytes, path: str, label: str | None, split: str) -> None:
        """Add an image that has no file of its own, by way of a scratch file."""
        self.items.append(Item(path, label, split, scratch.name, scratch.tell(), len(content)))
        scratch.write(content)
