"""One reading of labels as files store them, for tables, tars, Parquet and the camera-trap standards."""

import re

import numpy as np

from ...console import warn
from ...errors import some
from ..ids import UNLABELLED
from .source import Source
from .vocabulary import is_placeholder

SEVERAL = "\x1f"  # between the labels of an image that has more than one
_WHOLE = re.compile(r"(-?\d+)(\.0+)?")
_BLANK, _NO_ANIMAL = {"blank", "empty"}, {"human", "person", "vehicle"}


def _one_class(names: set[str]) -> set[str]:
    """An animal counts before a person or a vehicle, and those before a blank."""
    for lesser in (_BLANK, _NO_ANIMAL):
        names = {name for name in names if name.casefold() not in lesser} or names
    return names


def settle_labels(source: Source, origin: object, separators: str = "") -> None:
    """Turn the stored labels of `source` into classes. An image of several classes is left unlabelled.

    `1.0` is `1`, since tables turn whole numbers into floats. A label that has one of the `separators` is several,
    if one of its parts is a label elsewhere. A comma occurs in names too, so there all parts must be.
    """
    stored, source.names = list(source.names), {}
    single = {name for label in stored for name in label.split(SEVERAL)}
    gaps = {name for name in single if name.casefold() == "nan" and not source.keeps(name)}
    numbered = all(_WHOLE.fullmatch(name) or not name or source.no_class(name, note=False) for name in single - gaps)
    gaps = gaps if numbered and single - gaps - {""} else set()
    gaps |= {name for name in single if is_placeholder(name) and source.no_class(name)}

    def usual(name: str) -> str:
        if name.casefold() == "person" and not source.keeps(name):
            return "human"
        return found[1] if (found := _WHOLE.fullmatch(name)) and (numbered or found[1] in single) else name

    def parts(name: str) -> list[str]:
        split = [part.strip() for part in re.split(f"[{separators}]", name)] if separators else [name]
        return split if (all if "," in name else any)(part in single for part in split) else [name]

    classes = [
        _one_class({usual(part) for name in label.split(SEVERAL) for part in parts(name)} - {"", *gaps})
        for label in stored
    ]
    names = [name if len(own) == 1 and not source.no_class(name := min(own)) else None for own in classes]
    mixed = np.flatnonzero(np.isin(source.labels, [number for number, own in enumerate(classes) if len(own) > 1]))
    source.labels[:] = np.array([*map(source.number, names), UNLABELLED], np.int32)[source.labels]
    source.order = [name for name in dict.fromkeys(map(usual, source.order)) if name in source.names]
    if len(mixed):
        paths = some([source.item(image).path for image in mixed[:20].tolist()])
        warn(f"{origin} gives {len(mixed):,} images several classes, so they are left unlabelled: {paths}.")
