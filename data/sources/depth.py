"""Images of more than eight bits. One range for a whole set brings them to eight, so brightness stays comparable."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

Range = tuple[float, float]  # the values that become black and white
Levels = Mapping[str, Range]  # for the kinds `integer` and `float`
_TAIL = 0.05  # percent of an image's values at each end, so that a few hot pixels set nothing
_SAMPLE = 2**20  # values of one image
_FEWEST_VALUES = 16  # of an image that is not a mask
_NO_DATA = 1e30  # Larger values mark gaps.
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_deep_ppm(image: Any) -> bool:
    return any(tile.codec_name == "ppm" and tile.args[-1] > 255 for tile in getattr(image, "tile", ()))


def is_deep(image: Image.Image) -> bool:
    """Tell it from the header of an image that has not been loaded."""
    colour = image.mode in ("RGB", "RGBA") and any(";16" in _raw_mode(tile) for tile in getattr(image, "tile", ()))
    return image.mode.startswith(("I", "F")) or (colour and image.format in ("PNG", "TIFF")) or _is_deep_ppm(image)


def deep_values(opening: Callable[[], Image.Image]) -> np.ndarray:
    """Return a deep image's values. Pillow keeps one of a colour's two bytes, so it is asked for each in turn."""
    if (image := opening()).mode not in ("RGB", "RGBA"):
        return np.asarray(image)
    low: Any = opening()
    if _is_deep_ppm(low):
        low.fp.seek(low.tile[0].offset)
        return np.frombuffer(low.fp.read(), ">u2", 3 * low.height * low.width).reshape(low.height, low.width, 3)
    for place, tile in enumerate(low.tile):
        mode = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
        low.tile[place] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    return np.asarray((np.asarray(image).astype(np.uint16) << 8 | np.asarray(low))[..., :3])


def _kind(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def _without_marks(real: np.ndarray) -> np.ndarray:
    """Leave out a value at either end that lies further from the others than those spread.

    Such a value marks saturation, a gap or padding, as 65535, -9999 and 0 do.
    """
    if len(distinct := np.unique(real)) < _FEWEST_VALUES:
        return real
    low, high = distinct[1], distinct[-2]
    kept: np.ndarray = real[(real >= low - (high - low)) & (real <= high + (high - low))]
    return kept


def extent(values: np.ndarray) -> dict[str, Range]:
    """Return the range of one image's values, under its kind."""
    stride = 1 + math.isqrt(values.size // _SAMPLE)
    if not len(real := (sample := values[::stride, ::stride].astype(np.float64))[np.abs(sample) < _NO_DATA]):
        return {}
    low, high = np.percentile(_without_marks(real), [_TAIL, 100 - _TAIL], method="nearest").tolist()
    return {_kind(values): (low, high)}


def joined(extents: Iterable[Levels]) -> dict[str, Range]:
    whole: dict[str, Range] = {}
    for own in extents:
        for kind, (low, high) in own.items():
            whole[kind] = min(low, whole.get(kind, own[kind])[0]), max(high, whole.get(kind, own[kind])[1])
    return whole


def _nominal(kind: str, high: float) -> Range:
    return (0, 65536) if kind == "integer" else (0, 256 / 255) if high <= 1 else (0, 256)


def levels_for(whole: Levels) -> dict[str, Range]:
    """Return a set's levels. One that fills a quarter of its type's usual range, or has one value, keeps that range."""
    levels = {}
    for kind, (low, high) in whole.items():
        usual = _nominal(kind, high)
        fills = low >= 0 and high <= usual[1] and 4 * (high - low) >= usual[1]
        levels[kind] = usual if fills or low == high else (low, high)
    return levels


def eight_bits(values: np.ndarray, levels: Levels) -> np.ndarray:
    """A kind that `levels` lacks takes its type's usual range."""
    real = np.nan_to_num(values.astype(np.float64))
    low, high = levels.get(_kind(values)) or _nominal(_kind(values), real.max())
    return np.asarray(((real.clip(low, high) - low) * (256 / (high - low))).clip(0, 255).astype(np.uint8))
