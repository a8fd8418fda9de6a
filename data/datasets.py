"""Public data sets by name: `dataset:digits`, `dataset:cifar10` and `dataset:cifar100`."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from ..errors import TaxoscopeError
from .source import Source


def _add(source: Source, scratch: BinaryIO, split: str, samples: Iterable[tuple[np.ndarray, int]]) -> None:
    for number, (pixels, target) in enumerate(samples):
        content, label = io.BytesIO(), source.classes[target]
        Image.fromarray(pixels).save(content, "PPM")  # uncompressed here: the workers compress in parallel
        source.spool(scratch, content.getvalue(), f"{split}/{label}/{number:05d}.png", label, split)


def _digits(scratch: BinaryIO) -> Source:
    """scikit-learn's 1,797 handwritten digits. Every fifth is test data."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    held_out = np.arange(len(pixels)) % 5 == 0
    source = Source(classes=[str(digit) for digit in range(10)])
    for split, rows in (("train", ~held_out), ("test", held_out)):
        _add(source, scratch, split, zip(pixels[rows], digits.target[rows], strict=True))
    return source


def _cifar(name: str, scratch: BinaryIO) -> Source:
    """torchvision checks the makers' MD5 sums before it opens their files."""
    from torchvision import datasets

    reader = getattr(datasets, name.upper())
    root = Path(os.environ.get("TAXOSCOPE_DATASETS", Path.home() / ".cache/taxoscope/datasets"))
    source = Source()
    for split in ("train", "test"):
        try:
            part = reader(root, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise TaxoscopeError(
                f"Cannot download {name}: {error}. Put {reader.filename} from {reader.url} into {root}, "
                "or name its folder in TAXOSCOPE_DATASETS."
            ) from None
        source.classes = part.classes
        _add(source, scratch, split, zip(part.data, part.targets, strict=True))
    return source


def read_dataset(name: str, scratch: BinaryIO) -> Source:
    if name == "digits":
        return _digits(scratch)
    if name in ("cifar10", "cifar100"):
        return _cifar(name, scratch)
    raise TaxoscopeError(f"There is no dataset:{name}. Use digits, cifar10 or cifar100, or give a folder.")
