"""Imitations of good photos from other fields. Every one is distinct, though many are alike."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from .spoiling import as_image, encoded, noisy, stamped

Random = np.random.Generator
Photos = Sequence[Path]


def _any(photos: Photos, random: Random) -> Image.Image:
    return Image.open(photos[random.integers(len(photos))]).convert("RGB")


def _with_object(scene: Image.Image, photos: Photos, side: float, reach: float, random: Random) -> Image.Image:
    """An oval from a photo, `side` of the scene's width across, within `reach` of its middle."""
    size = round(side * scene.width), round(side * scene.width * random.uniform(0.5, 0.9))
    ImageDraw.Draw(oval := Image.new("L", size)).ellipse((0, 0, *size), 255)
    corner = (0.5 + random.uniform(-reach, reach, 2)) * np.subtract(scene.size, size)
    scene.paste(_any(photos, random).resize(size), tuple(corner.astype(int)), oval)
    return scene


def camera_trap(photos: Photos, random: Random) -> bytes:
    """Four fixed cameras, each frame with another small animal. Half are grey, dark and lit by a flash."""
    camera, night = random.integers(4), random.random() < 0.5
    scene = Image.open(photos[camera * len(photos) // 4]).convert("RGB").resize((384, 288))
    scene = _with_object(scene, photos, random.uniform(0.05, 0.15), 0.4, random)
    if night:
        y, x = np.ogrid[-1.3:0.7:288j, -1:1:384j]
        lit = np.asarray(scene.convert("L").filter(ImageFilter.GaussianBlur(1))) * 0.6 / (1 + 1.5 * (x**2 + y**2))
        scene = noisy(lit, 4, random).convert("RGB")
    return encoded(stamped(scene, np.random.default_rng(camera)), "JPEG", 85)


def microscopy(photos: Photos, random: Random) -> bytes:
    """One to twelve soft cells that glow on black, some dimly."""
    pen = ImageDraw.Draw(cells := Image.new("L", (192, 192)))
    for centre in random.uniform(30, 162, (random.integers(1, 13), 2)):
        radii = random.uniform(3, 14, 2)
        pen.ellipse((*(centre - radii), *(centre + radii)), int(random.uniform(45, 200)))
    glow = np.asarray(cells.filter(ImageFilter.GaussianBlur(random.uniform(1.5, 3))), np.float32)
    return encoded(noisy(4 + glow[..., None] * np.roll([1, 0.2, 0], random.integers(3)), 2, random), "JPEG", 92)


def on_white(photos: Photos, random: Random) -> bytes:
    """A product or a pressed plant, from a tenth of the frame across."""
    sheet = Image.new("RGB", (256, 320), "white")
    return encoded(_with_object(sheet, photos, random.uniform(0.1, 0.8), 0.1, random), "JPEG")


def drawing(photos: Photos, random: Random) -> bytes:
    """One figure in pen, drawn a little differently each time."""
    points = np.random.default_rng(0).uniform(40, 216, (9, 2)) + random.normal(0, 4, (9, 2))
    ImageDraw.Draw(page := Image.new("L", (256, 256), 255)).line(points.ravel().tolist(), 0, int(random.integers(1, 4)))
    return encoded(page)


def satellite(photos: Photos, random: Random) -> bytes:
    """Hazy tiles of 64 pixels: fields and woods, with little contrast."""
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(64), np.fft.fftfreq(64))).clip(1 / 64)
    land = np.fft.ifft2(np.fft.fft2(random.normal(size=(64, 64))) / frequency ** random.uniform(1, 1.7)).real
    return encoded(
        as_image(random.uniform(50, 120, 3) + (land / land.std())[..., None] * random.uniform(2, 25)), "JPEG"
    )


def enlarged(photos: Photos, random: Random) -> bytes:
    """From 32 pixels to 224."""
    box = (*random.uniform(0, 16, 2), *random.uniform(48, 64, 2))
    image = Image.open(photos[random.integers(len(photos))]).convert("RGB").resize((64, 64)).resize((32, 32), box=box)
    return encoded(image.resize((224, 224)), "JPEG")


@cache
def _digits() -> np.ndarray:
    from sklearn.datasets import load_digits

    return load_digits().images


def imitations(photos: Photos, count: int, random: Random) -> dict[str, list[bytes]]:
    """The files of `count` images of each field, and of scikit-learn's real digits of 8 pixels."""
    fields: list[Callable[[Photos, Random], bytes]] = [camera_trap, microscopy, on_white, drawing, satellite, enlarged]
    made = {field.__name__.replace("_", " "): [field(photos, random) for _ in range(count)] for field in fields}
    return made | {"digits": [encoded(as_image(digit * 255 / 16)) for digit in random.permutation(_digits())[:count]]}
