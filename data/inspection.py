"""One decode of a stored image gives all that is needed to judge its quality and to find its copies."""

import numpy as np
from PIL import Image

from .duplicates import SIGNATURE, sign
from .quality import MEASURES, SIDE, measure
from .sources.images import open_stored

FORMAT = 1  # of a record's meaning, for the name of a cache
RECORD = np.dtype([("measures", MEASURES), ("signature", SIGNATURE)])


def inspect_image(stored: bytes) -> np.ndarray:
    """A `RECORD`, with no dimensions, that depends on these bytes alone. `np.stack` joins many."""
    image = open_stored(stored)
    size, tables = image.size, getattr(image, "quantization", None)
    scale = min(1, SIDE / (image.width * image.height) ** 0.5)
    width, height = (max(1, round(side * scale)) for side in size)
    drafted = image.draft("RGB", (round(1.2 * width), round(1.2 * height)))
    small = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC, drafted[1] if drafted else None)
    return np.array((measure(np.asarray(small)), sign(small, size, tables)), RECORD)
