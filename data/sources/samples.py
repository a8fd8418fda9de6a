"""What a tar or a Parquet file is found to hold."""

from collections import Counter
from typing import NamedTuple

from pydantic import BaseModel

from .depth import Levels
from .label_names import SEVERAL
from .tables import tidy


class Measure(NamedTuple):
    """What is noted of an image's bytes. `side`, `plain` and `problem` are known only if it was decoded."""

    size: int = 0
    digest: int = 0
    side: int = 0  # the longer one
    plain: bool = False  # whether `pack` would store these very bytes
    problem: str = ""
    extent: Levels | None = None  # of its values, if it has more than eight bits


class Sample(NamedTuple):
    path: str
    label: str | None
    offset: int  # of the image's bytes in a tar, or its row in a Parquet file
    measure: Measure


class Remarks(BaseModel):
    """All that a file holds besides its samples."""

    seekable: bool = False  # whether an image's bytes lie at its offset
    ignored: Counter[str] = Counter()  # members that are not images, by suffix
    companions: list[str] = []  # masks and other further images of a sample
    lost: list[str] = []  # the keys of labels that belong to no image
    fields: set[str] = set()  # that could name the label
    classes: list[str] = []  # in the file's own order, where it has one
    zeroed: bool = False  # whether it ends in more zeros than it needs


def label_of(value: object) -> str | None:
    """Return the name that a stored label stands for. Tables turn whole numbers into floats, and gaps into NaN."""
    if isinstance(value, bytes):
        value = value.decode()
    if value is None or value != value:
        return None
    if isinstance(value, list) and (len(value) < 2 or all(isinstance(name, str) for name in value)):
        return SEVERAL.join(filter(None, map(label_of, value))) or None
    if not isinstance(value, str | int | float):
        raise ValueError(f"its label is a {type(value).__name__}, and not one name or number")
    name = tidy(str(int(value) if isinstance(value, float) and value.is_integer() else value))
    return None if name in ("", "-1") else name
