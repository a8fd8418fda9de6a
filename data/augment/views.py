"""The weak, strong and evaluation views."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..chance import Dice
from ..images import Frame
from ..pixels import Squares, upload
from ..settings import AugmentSettings
from . import colour, geometry
from .geometry import Floats

View = Literal["weak", "strong", "centre"]
_JITTER = (
    (colour.brightness, 1, 0.4),
    (colour.contrast, 1, 0.4),
    (colour.saturation, 1, 0.2),
    (colour.hue, 0, 0.1),
)


def _apply(x: Tensor, where: NDArray[np.bool_], operation: Callable[..., Tensor], *parameters: Floats) -> None:
    """Replace some rows of `x` by `operation` of them and of their parameters."""
    if where.any():
        rows = upload(np.flatnonzero(where), x.device)
        values = [upload(parameter[where], x.device) for parameter in parameters]
        x.index_copy_(0, rows, operation(x.index_select(0, rows), *values))


def _fixmatch(x: Tensor, dice: Dice, turn: int) -> None:
    """Give half of the images one of FixMatch's 14 operations, at a magnitude of 0.1 to 0.9."""
    count = len(x)
    chosen = np.where(dice.chance(f"use {turn}", 0.5), dice.integers(f"operation {turn}", 0, 13), 13)
    magnitude = dice.integers(f"magnitude {turn}", 1, 9) / 10
    signed = np.where(dice.chance(f"sign {turn}", 0.5), magnitude, -magnitude)
    moves = np.stack(
        [
            geometry.rotation(np.radians(30 * signed)),
            geometry.affine(count, xy=0.3 * signed, x0=0.3 * signed),  # shears hold the top left corner
            geometry.affine(count, yx=0.3 * signed, y0=0.3 * signed),
            geometry.affine(count, x0=0.6 * signed),
            geometry.affine(count, y0=0.6 * signed),
        ]
    )
    _apply(x, chosen < 5, geometry.warp, moves[chosen.clip(max=4), np.arange(count)])
    for number, blend in enumerate((colour.brightness, colour.saturation, colour.contrast, colour.sharpness), 5):
        _apply(x, chosen == number, blend, 0.05 + 0.9 * magnitude)
    _apply(x, chosen == 9, colour.autocontrast)
    _apply(x, chosen == 10, colour.equalise)
    _apply(x, chosen == 11, colour.posterise, 4 + np.floor(4 * magnitude))
    _apply(x, chosen == 12, colour.solarise, 1 - magnitude)  # 13 is the identity


@dataclass(frozen=True)
class Views:
    settings: AugmentSettings
    size: int

    @property
    def frame(self) -> Frame:
        return Frame(self.size, self.settings.centre_crop, self.settings.bicubic)

    def draw(self, squares: Squares, views: tuple[View, ...], dice: list[Dice]) -> Tensor:
        """(views, n, 3, size, size). Random views of one kind are made together, in one set of kernels."""
        source = squares.pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
        drawn: dict[int, Tensor] = {}
        for kind in dict.fromkeys(views):
            places = [place for place, view in enumerate(views) if view == kind]
            make = {"weak": self._weak, "strong": self._strong}[kind]
            made = make(
                source.expand(len(places), *source.shape).flatten(0, 1),
                np.tile(squares.aspects, len(places)),
                Dice.joined([dice[place] for place in places]),
            )
            drawn.update(zip(places, made.chunk(len(places)), strict=True))
        return torch.stack([drawn[place] for place in range(len(views))])

    def _warp(self, x: Tensor, maps: Floats, outside: str) -> Tensor:
        return geometry.warp(x, upload(maps, x.device), self.size, outside, self.settings.bicubic)

    def _turned(self, maps: Floats, dice: Dice) -> Floats:
        if self.settings.distort:
            maps = geometry.compose(maps, geometry.distortion(dice, self.settings.distort))
        maps[dice.chance("flip", self.settings.flip), :, 0] *= -1
        return maps

    def _weak(self, source: Tensor, aspects: Floats, dice: Dice) -> Tensor:
        settings = self.settings
        padded = dice.chance("padded", settings.pad_crop)
        if settings.shift_only:
            maps = geometry.shifted_crop(aspects, dice, settings.centre_crop)
        else:
            maps = geometry.resized_crop(aspects, dice, settings.min_area)
        maps[padded] = geometry.padded_crop(aspects[padded], dice[padded], self.size)
        maps = self._turned(maps, dice)
        x = source.new_empty(len(source), 3, self.size, self.size)
        for where, outside in ((padded, "zeros"), (~padded, "border")):
            if where.all():
                x = self._warp(source, maps, outside)
            elif where.any():
                rows = upload(np.flatnonzero(where), x.device)
                x.index_copy_(0, rows, self._warp(source.index_select(0, rows), maps[where], outside))

        if (jittered := dice.chance("jitter", settings.jitter)).any():
            amounts = 2 * dice.table("jitter amounts", 4) - 1
            for turn in dice.permutations("jitter order", 4).T:
                for number, (operation, neutral, strength) in enumerate(_JITTER):
                    _apply(x, jittered & (turn == number), operation, neutral + strength * amounts[:, number])
        _apply(x, dice.chance("solarise", settings.solarise), colour.solarise, dice.uniform("threshold"))
        _apply(x, dice.chance("equalise", settings.equalise), colour.equalise)
        _apply(x, dice.chance("grey", settings.grey), colour.grey)
        _apply(x, dice.chance("blur", settings.blur), colour.blur, dice.uniform("sigma", 0.1, 2))
        return x

    def _strong(self, source: Tensor, aspects: Floats, dice: Dice) -> Tensor:
        x = self._warp(source, self._turned(geometry.padded_crop(aspects, dice, self.size), dice), "reflection")
        for turn in range(self.settings.strong_operations):
            _fixmatch(x, dice, turn)
        side = round(self.settings.cutout * self.size)
        corners = np.floor(dice.table("cutout", 2) * self.size - side / 2).clip(min=0)
        return geometry.cutout(x, upload(corners, x.device), side)
