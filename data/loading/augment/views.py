"""The weak, strong and evaluation views."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from ...randomness import SampleRng
from ...settings import AugmentSettings
from ...sources.images import Frame
from ..pixels import Squares
from . import geometry
from .geometry import Floats
from .program import WIDTH, Operation, Renderer, instruction, render

View = Literal["weak", "strong", "centre"]
# Each operation, its neutral amount, and its strength.
_JITTER = np.array(
    [
        (Operation.BRIGHTNESS, 1, 0.4),
        (Operation.CONTRAST, 1, 0.4),
        (Operation.SATURATION, 1, 0.2),
        (Operation.HUE, 0, 0.1),
    ]
).T
_FIXMATCH = np.array(
    [
        *[Operation.AFFINE] * 5,
        *(Operation.BRIGHTNESS, Operation.SATURATION, Operation.CONTRAST, Operation.SHARPNESS),
        *(Operation.AUTOCONTRAST, Operation.EQUALISE, Operation.POSTERISE, Operation.SOLARISE, Operation.NOTHING),
    ]
)


def _fixmatch(rng: SampleRng, turn: int) -> Floats:
    """Give half of the images one of FixMatch's 14 operations, at a magnitude of 0.1 to 0.9."""
    chosen = np.where(rng.bernoulli(f"use {turn}", 0.5), rng.integers(f"operation {turn}", 0, 13), 13)
    magnitude, count = rng.integers(f"magnitude {turn}", 1, 9) / 10, len(chosen)
    signed = np.where(rng.bernoulli(f"sign {turn}", 0.5), magnitude, -magnitude)
    moves = np.stack(
        [
            geometry.rotation(np.radians(30 * signed)),
            geometry.affine(count, xy=0.3 * signed, x0=0.3 * signed),  # shears hold the top left corner
            geometry.affine(count, yx=0.3 * signed, y0=0.3 * signed),
            geometry.affine(count, x0=0.6 * signed),
            geometry.affine(count, y0=0.6 * signed),
        ]
    )
    operations = _FIXMATCH[chosen]
    amounts = np.select(
        [operations == Operation.POSTERISE, operations == Operation.SOLARISE],
        [4 + np.floor(4 * magnitude), 1 - magnitude],
        0.05 + 0.9 * magnitude,
    )
    warps = instruction(operations, moves[chosen.clip(max=4), np.arange(count)])
    return np.where((operations == Operation.AFFINE)[:, None], warps, instruction(operations, amounts))


@dataclass(frozen=True)
class Views:
    settings: AugmentSettings
    size: int
    renderer: Renderer = field(default=render, repr=False)  # caches are named after the `repr`
    max_area: float = field(default=1.0, repr=False)  # of a resized crop; only `Crops`, never cached, have less

    @property
    def frame(self) -> Frame:
        return Frame(self.size, None if self.settings.whole_frame else self.settings.centre_crop, self.settings.bicubic)

    def draw(self, squares: Squares, views: tuple[View, ...], rngs: list[SampleRng]) -> Tensor:
        """(views, n, 3, size, size)."""
        program = self.program(squares.aspects, views, rngs)
        drawn = self.renderer(squares.pixels, program, self.size, self.settings.bicubic)
        return drawn.view(len(views), -1, *drawn.shape[1:])

    def program(self, aspects: Floats, views: tuple[View, ...], rngs: list[SampleRng]) -> Floats:
        """For every image's first view, then for every image's second, and so on."""
        drawn, aspects = [], np.ones_like(aspects) if self.settings.whole_frame else aspects
        for kind in dict.fromkeys(views):
            places = [place for place, view in enumerate(views) if view == kind]
            make = {"weak": self._weak, "strong": self._strong}[kind]
            made = make(np.tile(aspects, len(places)), SampleRng.joined([rngs[place] for place in places]))
            drawn.append((places, np.stack([step for step in made if step[:, 0].any()], axis=1)))
        program = np.zeros((len(views), len(aspects), max(steps.shape[1] for _, steps in drawn), WIDTH))
        for places, steps in drawn:
            program[places, :, : steps.shape[1]] = steps.reshape(len(places), len(aspects), -1, WIDTH)
        return program.reshape(-1, *program.shape[2:])

    def _turned(self, maps: Floats, rng: SampleRng) -> Floats:
        if self.settings.distort:
            maps = geometry.compose(maps, geometry.distortion(rng, self.settings.distort))
        maps[rng.bernoulli("flip", self.settings.flip), :, 0] *= -1
        return maps

    def _weak(self, aspects: Floats, rng: SampleRng) -> list[Floats]:
        settings = self.settings
        padded = rng.bernoulli("padded", settings.pad_crop)
        if settings.shift_only:
            maps = geometry.shifted_crop(aspects, rng, settings.centre_crop)
        else:
            maps = geometry.resized_crop(aspects, rng, settings.min_area, self.max_area)
        maps[padded] = geometry.padded_crop(aspects[padded], rng[padded], self.size)
        steps = [instruction(np.where(padded, Operation.CROP_ZEROS, Operation.CROP_BORDER), self._turned(maps, rng))]

        if (jittered := rng.bernoulli("jitter", settings.jitter)).any():
            operations, neutral, strength = _JITTER
            amounts, rows = neutral + strength * (2 * rng.table("jitter amounts", 4) - 1), np.arange(len(aspects))
            for turn in rng.permutations("jitter order", 4).T:
                steps.append(instruction(jittered * operations[turn], amounts[rows, turn]))
        return [
            *steps,
            instruction(rng.bernoulli("solarise", settings.solarise) * Operation.SOLARISE, rng.uniform("threshold")),
            instruction(rng.bernoulli("equalise", settings.equalise) * Operation.EQUALISE),
            instruction(rng.bernoulli("grey", settings.grey) * Operation.GREY),
            instruction(rng.bernoulli("blur", settings.blur) * Operation.BLUR, rng.uniform("sigma", 0.1, 2)),
        ]

    def _strong(self, aspects: Floats, rng: SampleRng) -> list[Floats]:
        count, side = len(aspects), round(self.settings.cutout * self.size)
        maps = self._turned(geometry.padded_crop(aspects, rng, self.size), rng)
        corners = np.floor(rng.table("cutout", 2) * self.size - side / 2).clip(min=0)
        return [
            instruction(np.full(count, Operation.CROP_REFLECTION), maps),
            *(_fixmatch(rng, turn) for turn in range(self.settings.strong_operations)),
            instruction(np.full(count, Operation.CUTOUT), np.column_stack([corners, np.full(count, side)])),
        ]
