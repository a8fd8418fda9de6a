"""What is wrong with a frame, if anything: it is blank, black, blown out or blurred.

`measure` looks at one image alone, so its numbers can be cached. `limits_for` relaxes the limits for a collection that
is dark, pale or soft by nature, and `verdicts` applies them.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Limits = Mapping[str, float]

SIDE = 88  # images are measured at the area of a square of this side, or at their own if that is less
MEASURES = np.dtype(
    [
        ("light", "<f4"),  # how far the brightest spot is from black, in levels of 255
        ("shade", "<f4"),  # how far the darkest spot is from white
        ("detail", "<f4"),  # the largest departure from a smooth surface
        ("structure", "<f4"),  # how unlike noise those departures are: about 0 for noise, and up to 1
        ("sharpness", "<f4"),  # of the strongest edges, in the softest direction; about 1 over their width in pixels
        ("substance", "<f4"),  # from 1 if nothing is clipped, to -1 or less if clipping has left only shreds
        ("on_white", "?"),  # a drawing or an object, with clean white all round
    ]
)
DEFAULT_LIMITS: Limits = {
    "light": 30.0,
    "shade": 32.0,
    "detail": 4.0,
    "structure": 0.3,
    "sharpness": 0.7,
    "substance": -0.2,
}
# A limit is at most these shares of a collection's upper quartile, and of its labelled images' lowest decile.
_SHARES = {
    "light": (0.2, 0.5),
    "shade": (0.2, 0.5),
    "detail": (0.07, 0.4),
    "structure": (0.4, 0.6),
    "sharpness": (0.5, 0.71),
}
_SUBSTANCE_MARGINS = 1.0, 0.4  # likewise, but subtracted
_ENOUGH_LABELLED = 20
_GREY = np.array([0.3, 0.45, 0.25], np.float32)  # with more blue than luma has, since a stain may be only blue
_COS, _SIN = (turn(np.arange(12, dtype=np.float32) * np.float32(np.pi / 12)) for turn in (np.cos, np.sin))
_SLOPES, _BENDS = np.column_stack([_COS, _SIN]), np.column_stack([_COS**2, 2 * _COS * _SIN, _SIN**2])


def _mean(rows: Floats) -> Floats:
    return (rows[2:] + 2 * rows[1:-1] + rows[:-2]) * np.float32(0.25)


def _slope(rows: Floats) -> Floats:
    return (rows[2:] - rows[:-2]) / 2


def _bend(rows: Floats) -> Floats:
    return rows[2:] - 2 * rows[1:-1] + rows[:-2]


def _spots(values: Floats) -> Floats:
    """Smoothed, so that no single pixel decides."""
    return _mean(_mean(values).T)


@cache
def _polynomials(length: int) -> Floats:
    """Orthonormal columns, of a degree that follows a vignette but cannot follow a small image's subject."""
    return np.linalg.qr(np.vander(np.linspace(-1, 1, length), min(5, 1 + length // 6)))[0].astype(np.float32)


def _detail_and_structure(grey: Floats) -> tuple[float, float]:
    """Noise has neither neighbours that agree nor a peak that stands out, as a small object's does."""
    down, across = map(_polynomials, grey.shape)
    rest = grey - down @ (down.T @ grey @ across) @ across.T
    spots, power = np.abs(_spots(rest)), np.mean(rest**2) + 1e-3
    agreement = max(np.mean(rest[1:] * rest[:-1]), np.mean(rest[:, 1:] * rest[:, :-1])) / power
    prominence = spots.max() / np.sqrt(np.mean(spots**2) + 1e-3)
    return spots.max(), np.clip(max(agreement, (prominence - 4) / 5), 0, 1)


def _sharpness(grey: Floats) -> float:
    """Second derivatives over first, so contrast cancels. Fourth powers let a small sharp subject decide."""
    level, sloped, bent = (along(grey.T).T for along in (_mean, _slope, _bend))
    grain = np.abs(_bend(bent)).ravel()
    deviation = np.partition(grain, rank := int(0.3 * len(grain)))[rank] / (6 * 0.385)  # as for Gaussian noise
    slopes = np.stack([_mean(sloped), _slope(level)]).reshape(2, -1)
    bends = np.stack([_mean(bent), _slope(sloped), _bend(level)]).reshape(3, -1)
    noise, ratios = 9 * (min(deviation, 1.2) ** 2 + 0.1), []
    for to_slope, to_bend in zip(_SLOPES, _BENDS, strict=True):  # one by one, which stays in the processor's cache
        slope, bend = (to_slope @ slopes) ** 2, np.maximum((to_bend @ bends) ** 2 - noise, 0)
        ratios.append(bend @ bend / (slope @ slope + 0.01 * len(slope)))
    return float(min(ratios) ** 0.25)


def _substance_and_on_white(highest: Floats, lowest: Floats) -> tuple[float, bool]:
    """A subject on white is solid. Overexposure leaves shreds, and fringes in which only some channels are clipped."""
    clipped, marked = highest >= 245, lowest < 235
    near = clipped[1:-1, 1:-1] | clipped[2:, 1:-1] | clipped[:-2, 1:-1] | clipped[1:-1, 2:] | clipped[1:-1, :-2]
    solid = (~near).sum() / max(1, int((marked | ~clipped)[1:-1, 1:-1].sum()))
    fringes = (clipped & marked).sum() / max(1, int(marked.sum()))
    rim = np.concatenate([marked[1], marked[-2], marked[:, 1], marked[:, -2]]).mean()
    substance = solid - clipped.mean() - 0.6 * min(fringes, 0.5)
    if marked.mean() > 0.75:  # a vivid sky or flower clips a channel without any white
        substance = max(substance, 0)
    return substance, bool(rim < 0.01 and fringes < 0.35 and lowest.min() < 160)


def measure(pixels: NDArray[np.uint8]) -> tuple[float | bool, ...]:
    """The fields of `MEASURES`, from (height, width, 3) bytes that have been shrunk as `SIDE` says."""
    bar = len(pixels) // 10  # cameras stamp text along the top and the bottom
    colours = pixels[bar : len(pixels) - bar].astype(np.float32)
    if min(colours.shape[:2]) < 3:
        colours = colours.repeat(3, axis=0).repeat(3, axis=1)
    (red, green, blue), grey = colours.transpose(2, 0, 1), colours @ _GREY
    highest, lowest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    light, shade = _spots(highest).max(), 255 - _spots(lowest).min()
    return light, shade, *_detail_and_structure(grey), _sharpness(grey), *_substance_and_on_white(highest, lowest)


def limits_for(measures: np.ndarray, labelled: NDArray[np.bool_] | None = None) -> dict[str, float]:
    """Limits for this collection, never stricter than the default. They can be stored as JSON.

    Labelled images are taken to be nine tenths good. Without enough of them, a quarter of all images must be good.
    """
    trusted = measures[:0] if labelled is None else measures[labelled]
    limits = dict(DEFAULT_LIMITS)
    everything = measures[:0] if len(trusted) >= _ENOUGH_LABELLED else measures
    for place, (sample, quantile) in enumerate([(everything, 0.75), (trusted, 0.1)]):
        for name in limits if len(sample) else ():
            usual = float(np.quantile(sample[name], quantile))
            limit = usual * _SHARES[name][place] if name in _SHARES else usual - _SUBSTANCE_MARGINS[place]
            limits[name] = min(limits[name], round(limit, 4))
    return limits


def verdicts(measures: np.ndarray, limits: Limits | None = None) -> list[str]:
    """For each image "", `black`, `blown-out`, `blank` or `blurred`."""
    low = {name: measures[name] < limit for name, limit in (limits or DEFAULT_LIMITS).items()}
    faults = {
        "black": low["light"],
        "blown-out": low["shade"] | (low["substance"] & ~measures["on_white"]),
        "blank": low["detail"] | low["structure"],
        "blurred": low["sharpness"],
    }
    found: list[str] = np.select(list(faults.values()), list(faults), "").tolist()
    return found
