"""Junk frames, copies and bursts made from a good photo. Each is a function of the generator that it is given."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

BLANK = ("flat", "vignette", "gradient", "noise")
BLACK = ("black", "black with bar", "underexposed")
BLOWN_OUT = ("overexposed", "washed out")
BLURRED = ("gaussian", "box", "defocus", "motion")
JUNK = (*BLANK, *BLACK, *BLOWN_OUT, *BLURRED)
COPIES = ("exact", "jpeg", "png", "webp", "smaller", "larger")
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS, Image.Resampling.BOX)


def encoded(image: Image.Image, kind: str = "PNG", quality: int = 90) -> bytes:
    image.save(file := io.BytesIO(), kind, quality=int(quality), compress_level=1, method=0)
    return file.getvalue()


def as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def noisy(values: np.ndarray, deviation: float, random: np.random.Generator) -> Image.Image:
    return as_image(values + deviation * random.standard_normal(values.shape, np.float32))


def stamped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """With a camera trap's bar of text along the bottom, and at times along the top too."""
    image, height = image.copy(), max(1, round(image.height * random.uniform(0.04, 0.08)))
    pen, (paper, ink) = ImageDraw.Draw(image), random.permutation(["black", "white"])
    for top in (image.height - height, 0)[: random.integers(1, 3)]:
        pen.rectangle((0, top, image.width, top + height - 1), paper)
        text = f"CAM{random.integers(99)}   21C   2021-03-14   {random.integers(24)}:{random.integers(10, 60)}"
        if height > 5:
            pen.text((4, top), text, ink, font_size=0.8 * height)
    return image


def _convolved(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    reach = len(kernel) // 2
    padded = np.pad(values.transpose(2, 0, 1), [(0, 0), (reach, reach), (reach, reach)], "reflect")
    shape = [-(-side // 32) * 32 for side in padded.shape[1:]]
    spectrum = np.fft.rfft2(padded, shape) * np.fft.rfft2((kernel / kernel.sum()).astype(np.float32), shape)
    return np.fft.irfft2(spectrum, shape)[:, 2 * reach :, 2 * reach :].transpose(1, 2, 0)[
        : len(values), : values.shape[1]
    ]


def _blurred(image: Image.Image, kind: str, random: np.random.Generator) -> np.ndarray:
    """As wide as a Gaussian of 1.33% to 6.7% of the longer side, and of at least a pixel."""
    radius = max(max(image.size) / 75, 1) * 5 ** random.random()
    radius = min(radius, max(max(image.size) / 15, 2))
    if kind in ("gaussian", "box"):
        blur = ImageFilter.GaussianBlur(radius) if kind == "gaussian" else ImageFilter.BoxBlur(3**0.5 * radius)
        return np.asarray(image.filter(blur), np.float32)
    reach, angle = int(np.ceil(2 * radius)), random.uniform(0, np.pi)
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1]
    kernel = (2 * radius + 0.5 - np.hypot(x, y)).clip(0, 1)
    if kind == "motion":
        kernel *= (1 - np.abs(x * np.sin(angle) - y * np.cos(angle))).clip(0)
    return _convolved(np.asarray(image, np.float32), kernel)


def spoil(image: Image.Image, kind: str, random: np.random.Generator) -> Image.Image:
    """A junk frame of one of the kinds in `JUNK`, at a random strength. Half have been through JPEG."""
    image = image.convert("RGB")
    values, grain = np.asarray(image, np.float32), random.choice([0, random.uniform(0, 3)])
    y, x = np.meshgrid(np.linspace(-1, 1, image.height), np.linspace(-1, 1, image.width), indexing="ij")
    if kind in BLANK:
        values, grain = np.zeros_like(values) + random.uniform(0, 255, 3), random.choice([0, random.uniform(0, 10)])
    if kind == "vignette":
        values *= 1 / (1 + random.uniform(0.05, 0.25) * (x**2 + y**2))[..., None] ** 2
    elif kind == "gradient":
        values += (random.uniform(-25, 25) * x + random.uniform(-25, 25) * y)[..., None]
    elif kind == "noise":
        values, grain = 128 + random.uniform(0.3, 1) * random.uniform(-128, 128, values.shape), 0
    elif kind in ("black", "black with bar"):
        values, grain = np.full_like(values, random.uniform(0, 14)), random.uniform(0, 6)
    elif kind == "underexposed":
        values = values * random.uniform(0.02, 0.09)
    elif kind == "overexposed":
        values = values * 4 * 2.5 ** random.random()
    elif kind == "washed out":
        values = 255 - (255 - values) * random.uniform(0.03, 0.1)
    elif kind in BLURRED:
        values = _blurred(image, kind, random)
    elif kind not in JUNK:
        raise ValueError(f"{kind!r} is not one of {JUNK}")
    image = noisy(values, grain, random)
    if kind == "black with bar":
        image = stamped(image, random)
    if random.random() < 0.5:
        image = Image.open(io.BytesIO(encoded(image, "JPEG", random.integers(50, 96)))).convert("RGB")
    return image


def copy_of(image: Image.Image, kind: str, random: np.random.Generator) -> bytes:
    """The file of a copy of one of the kinds in `COPIES`. An exact one is the file that `image` was opened from."""
    if kind == "exact" and getattr(image, "filename", ""):
        with open(image.filename, "rb") as file:
            return file.read()
    image = image.convert("RGB")
    if kind in ("exact", "png"):
        return encoded(image)
    if kind in ("jpeg", "webp"):
        return encoded(image, kind, random.integers(30, 96))
    scale = {"smaller": random.uniform(0.25, 0.9), "larger": random.uniform(1.1, 2)}[kind]
    size = [max(round(side * scale), min(side, 8)) for side in image.size]
    resized = image.resize(size, _FILTERS[random.integers(len(_FILTERS) - (kind == "larger"))])
    return encoded(resized, "JPEG" if max(size) > 64 else "PNG", random.integers(75, 96))


def burst(image: Image.Image, count: int, random: np.random.Generator) -> list[Image.Image]:
    """`count` more frames of the scene, each moved by up to 2% of its side, exposed by up to 8% more or less, noisy."""
    image, frames = image.convert("RGB"), []
    for _ in range(count):
        left, top = random.uniform(0, 0.04, 2) * image.size
        moved = image.resize(image.size, box=(left, top, left + 0.96 * image.width, top + 0.96 * image.height))
        frames.append(noisy(np.asarray(moved, np.float32) * random.uniform(0.92, 1.08), random.uniform(1, 4), random))
    return frames
