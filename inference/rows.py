"""The rows of `assignments.csv` and of a table of predictions. Nothing here needs torch."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from ..data.sources.tables import tidy, write_table

ALTERNATIVES = 8  # categories whose chances are kept for each image of a round
CONFIDENT = 0.5  # The nodes above a half lie on one path, so the deepest is the most informative.
ROW_ID = re.compile(r"(c[0-9a-f]{16}|d\d+-\d+)-\d{1,9}-\d{1,9}-[0-9a-f]{8}")


class Assignment(TypedDict):
    path: str
    category: str
    novel: bool
    confidence: float
    parent: str
    node: str
    unfamiliar: bool | None  # None if it was not computed
    quality: str
    duplicate_of: str
    source: Literal["user", "model"]
    id: str


class Overlay(NamedTuple):
    """What a person has said since a model was stored."""

    categories: Sequence[str] = ()  # the present name of each of the model's
    taxonomy: Sequence[tuple[str, str]] = ()
    corrected: Callable[[str, str, str], Any] = lambda path, content, category: {}  # the cells that a person changed
    round: int = 0
    revisions: Mapping[str, int] = {}


def name_checksum(name: str) -> str:
    return f"{zlib.crc32(tidy(name).encode(errors='backslashreplace')):08x}"


def row_id(content: str, round: int, revision: int, category: str) -> str:
    """Return the id by which an edit of a row is seen. `revision` tells it from rows of that photo already edited."""
    return f"{content}-{round}-{revision}-{name_checksum(category)}"


def write_assignments(path: Path, assignments: Iterable[Assignment]) -> None:
    def text(value: object) -> str:
        return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    write_table(path, list(Assignment.__annotations__), ([text(v) for v in row.values()] for row in assignments))
