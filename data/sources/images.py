"""The one place where a user's image file becomes upright 8-bit RGB pixels."""

import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from .depth import Levels, deep_values, eight_bits, extent, is_deep
from .metadata import bare_jpeg, bare_png

MAX_PIXELS = 500_000_000
HEAD = 32  # bytes of a file, which show whether it may have more than eight bits
NOMINAL: Levels = {}  # With these, a deep image takes its type's usual range.
SUFFIXES = frozenset("avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg mpo pgm png ppm tif tiff webp".split())  # noqa: SIM905
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF", "JPEG2000")
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
_ALWAYS_LOSSLESS_PIXELS = 256 * 256
_TURNS: dict[object, Image.Transpose] = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """Says why these bytes are not an image."""


def undecodable(name: str, reason: str) -> str:
    """Return the message for an image that was sound when it was packed or indexed, and fails only now."""
    return (
        f"Cannot decode {name}: {reason}. It could be decoded when it was packed or indexed, so install the same "
        "release of Pillow here, or run `taxoscope pack --skip-bad` here."
    )


def stored_side(image_size: int) -> int:
    """How far `discover` and `predict` shrink a photo before a view of `image_size` is cut from it."""
    return max(512, 2 * image_size)


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name.rpartition(".")[2].casefold() in SUFFIXES


@cache
def _add_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


@cache
def _prepare_pillow() -> None:
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice its limit, from the header alone
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a scanner's colour profile can pass 1 MB


def open_stored(stored: bytes) -> Image.Image:
    """An image that `standardise` returned, under the same limits."""
    _prepare_pillow()
    return Image.open(io.BytesIO(stored), formats=("JPEG", "PNG"))


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # malformed EXIF, which viewers ignore too
        return 1


def _turned(image: Image.Image, orientation: object) -> Image.Image:
    """Pillow's `exif_transpose` also writes the EXIF back, which fails on any tag of the wrong type."""
    if isinstance(orientation, tuple | bytes | str) and orientation:  # this tag's own type can be wrong too
        orientation = int(orientation[0]) if str(orientation[0]).isdecimal() else 1
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _naming_the_damage() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Image.UnidentifiedImageError:
        raise Unreadable("not an image in a known format") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def _open(raw: bytes) -> Image.Image:
    _prepare_pillow()
    if not raw:
        raise Unreadable("the file is empty")
    if raw[4:8] == b"ftyp":
        _add_heif()
    return Image.open(io.BytesIO(raw), formats=[name for name in _FORMATS if name in Image.OPEN])


def may_be_deep(head: bytes) -> bool:
    """Return whether a file begins as a TIFF, a PGM or PPM, a JPEG 2000 or a PNG of sixteen bits does."""
    if head.startswith(b"\x89PNG"):
        return head[24:25] == b"\x10"
    return head.startswith((b"II", b"MM", b"P2", b"P5", b"P6", b"Pf", b"\0\0\0\x0cjP", b"\xff\x4f"))


def image_extent(raw: bytes) -> Levels:
    """Return the range of an image's values if it is deep, and nothing otherwise or if it cannot be read."""
    with suppress(Unreadable), _naming_the_damage():
        if may_be_deep(raw) and is_deep(_open(raw)):
            return extent(deep_values(partial(_open, raw)))
    return {}


def _converted(raw: bytes, image: Image.Image, drafted_side: int, levels: Levels) -> Image.Image | None:
    """Decode an image, and return it upright and in RGB, or None if it is a plain JPEG or PNG that is so already."""
    if is_deep(image):
        pixels = Image.fromarray(eight_bits(deep_values(partial(_open, raw)), levels))
        image.load()  # Pillow turns a TIFF as it loads it, and then drops the tag.
        if image.mode == "RGBA":
            pixels.putalpha(image.getchannel("A"))
        return _rgb(_turned(pixels, _orientation(image)))
    plain = image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L") and not image.has_transparency_data
    scale = drafted_side / max(image.size)
    image.draft(None, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    image.load()
    orientation = _orientation(image)
    return None if plain and orientation == 1 else _rgb(_turned(image, orientation))


def examine(raw: bytes) -> tuple[int, bool]:
    """Return an image's longer side, and whether `standardise` would leave it untouched. Raise what that would.

    A JPEG is decoded at an eighth of its size, which still reads every byte of it.
    """
    with _naming_the_damage():
        side = max((image := _open(raw)).size)
        return side, _converted(raw, image, 1, NOMINAL) is None


def standardise(read: Callable[[], bytes], max_side: int | None, levels: Levels = NOMINAL) -> tuple[bytes, str, int]:
    """Return the bytes to store, their suffix, and the image's longer side.

    A plain JPEG or PNG that is upright and small enough is stored untouched. Anything else is
    turned upright, laid on white, reduced to its first frame and encoded again.
    """
    with _naming_the_damage():
        image = _open(raw := read())
        kind, side = image.format, max(image.size)
        converted = _converted(raw, image, limit := max_side or side, levels)
        if converted is None and side <= limit:
            return raw, "jpg" if kind == "JPEG" else "png", side
        image = _rgb(image) if converted is None else converted
    image.thumbnail((limit, limit), Image.Resampling.LANCZOS)
    image.info.clear()
    lossy = kind in _LOSSY and image.width * image.height > _ALWAYS_LOSSLESS_PIXELS
    out = io.BytesIO()
    image.save(out, "JPEG" if lossy else "PNG", quality=95)
    return out.getvalue(), "jpg" if lossy else "png", max(image.size)


def bare_copy(read: Callable[[], bytes], max_side: int | None, levels: Levels) -> tuple[bytes, str, int]:
    """Return what `standardise` does, without the metadata that says where and by whom a photo was taken."""
    stored, suffix, side = standardise(read, max_side, levels)
    return (bare_jpeg if suffix == "jpg" else bare_png)(stored), suffix, side


def to_square(stored: bytes, side: int) -> tuple[np.ndarray, float]:
    """Decode a stored image, stretched to (side, side, 3) bytes. Also return its width over its height."""
    image = open_stored(stored)
    aspect = image.width / image.height
    image.draft("RGB", (side, side))  # JPEG decodes at a half, a quarter or an eighth where that is enough
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)), aspect


class Frame(NamedTuple):
    """What evaluation and prediction see of an image. It depends on no other image, so features can be cached."""

    size: int
    crop: float | None  # the share of the shorter side; None for the whole image, stretched
    bicubic: bool

    def cut(self, stored: bytes) -> np.ndarray:
        """The central square of a stored image, or all of it, as (size, size, 3) bytes."""
        image = open_stored(stored).convert("RGB")
        width, height = image.size
        across, down = image.size if self.crop is None else [self.crop * min(image.size)] * 2
        box = (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2
        kind = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
        return np.asarray(image.resize((self.size, self.size), kind, box))
