"""Public data sets as their makers distribute them, found by name or by their layout."""

import io
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...console import say
from ...errors import TaxoscopeError
from ...storage import locked
from . import inaturalist
from .folders import read_folder
from .imagenet import read_imagenet, read_tiny_imagenet
from .semantic_shift import read_cub, read_herbarium
from .source import Item, Source

_SPLITS = {"train": "trainval", "test": "test"}


def _add_pixels(source: Source, split: str, samples: Iterable[tuple[np.ndarray, int]]) -> None:
    for number, (pixels, target) in enumerate(samples):
        content, label = io.BytesIO(), source.order[target]
        Image.fromarray(pixels).save(content, "PPM")  # uncompressed here: the workers compress in parallel
        source.spool(content.getvalue(), f"{split}/{label}/{number:05d}.png", label, split)


def _digits(source: Source) -> None:
    """scikit-learn's 1,797 handwritten digits. Every fifth is test data."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    held_out = np.arange(len(pixels)) % 5 == 0
    source.order = [str(digit) for digit in range(10)]
    for split, rows in (("train", ~held_out), ("test", held_out)):
        _add_pixels(source, split, zip(pixels[rows], digits.target[rows], strict=True))


def _torchvision(reader: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, reader)


@contextmanager
def _linked(folder: Path, name: str) -> Iterator[Path]:
    """`folder` under the name that torchvision looks for."""
    with tempfile.TemporaryDirectory() as root:
        (Path(root) / name).symlink_to(folder.resolve())
        yield Path(root) / name


def _add_files(source: Source, folder: Path, link: Path, split: str, samples: Iterable[tuple[Any, str]]) -> None:
    for file, label in samples:
        path = Path(file).relative_to(link)
        source.add(Item(path.as_posix(), str(folder / path)), label, split)


def _cifar(reader: str, folder: Path, link: Path, source: Source) -> None:
    """torchvision checks the makers' MD5 sums before it opens their files."""
    for split in _SPLITS:
        part = _torchvision(reader)(link.parent, train=split == "train")
        source.order = part.classes
        _add_pixels(source, split, zip(part.data, part.targets, strict=True))


def _pets(folder: Path, link: Path, source: Source) -> None:
    """torchvision's reader gives pixels alone, and not the files that they are from."""
    if not (folder / "images").is_dir():
        raise FileNotFoundError("it lacks the folder images")
    for split, theirs in _SPLITS.items():
        names = [line.split()[0] for line in (link / f"annotations/{theirs}.txt").read_text().splitlines() if line]
        samples = ((link / f"images/{name}.jpg", name.rpartition("_")[0]) for name in names)
        _add_files(source, folder, link, split, samples)


def _files_of(reader: str, link: Path, split: str) -> Iterator[tuple[str, str]]:
    """Each image's file and class. With `str` as its loader, the reader opens no image."""
    part = _torchvision(reader)(link.parent, split, loader=str)
    return ((file, part.classes[number]) for file, number in map(part.__getitem__, range(len(part))))


def _aircraft(folder: Path, link: Path, source: Source) -> None:
    for split, theirs in _SPLITS.items():
        _add_files(source, folder, link, split, _files_of("FGVCAircraft", link, theirs))


def _cars(folder: Path, link: Path, source: Source) -> None:
    for split in _SPLITS:
        _add_files(source, folder, link, split, _files_of("StanfordCars", link, split))


def _cars_in_makers_order(folder: Path, link: Path, source: Source) -> None:
    _cars(folder, link, source)
    source.order = _torchvision("StanfordCars")(link.parent).classes


class DataSet(NamedTuple):
    folder: str  # as it unpacks
    signs: tuple[str, ...]  # each is patterns of files that together show that a folder is this data set
    read: Callable[[Path, Path, Source], None]
    downloader: str | None = None  # torchvision's reader, if it knows where to download from


DATA_SETS = {
    "cifar10": DataSet("cifar-10-batches-py", ("batches.meta",), partial(_cifar, "CIFAR10"), "CIFAR10"),
    "cifar100": DataSet("cifar-100-python", ("meta train test",), partial(_cifar, "CIFAR100"), "CIFAR100"),
    "pets": DataSet("oxford-iiit-pet", ("annotations/trainval.txt",), _pets, "OxfordIIITPet"),
    "aircraft": DataSet("fgvc-aircraft-2013b", ("data/variants.txt",), _aircraft, "FGVCAircraft"),
    "cars": DataSet("stanford_cars", ("devkit/cars_meta.mat",), _cars),
    "cub": DataSet(
        "CUB_200_2011",
        ("images.txt images/[0-9][0-9][0-9].*/*.jpg",),
        lambda folder, _, source: read_cub(folder, source),
    ),
    "herbarium19": DataSet(
        "herbarium_19", ("small-train/[0-9]*/*.jpg",), lambda folder, _, source: read_herbarium(folder, source)
    ),
    "tinyimagenet": DataSet(
        "tiny-imagenet-200", ("val/val_annotations.txt",), lambda folder, _, source: read_tiny_imagenet(folder, source)
    ),
    "awa2": DataSet(
        "Animals_with_Attributes2",
        ("JPEGImages/grizzly+bear/*.jpg",),
        lambda folder, _, source: read_folder(folder / "JPEGImages", source),
    ),
    "imagenet": DataSet(
        "imagenet",
        ("ILSVRC2012_devkit_t12/data/meta.mat", "ILSVRC2012_devkit_t12.tar.gz", "LOC_val_solution.csv"),
        lambda folder, _, source: read_imagenet(folder, source),
    ),
    "inat21": DataSet(
        "inat21", inaturalist.SIGNS, lambda folder, _, source: inaturalist.read_inaturalist(folder, source)
    ),
}
# The same folders, with their classes in the order that the Semantic Shift Benchmark counts them in.
_SSB_READERS = {"aircraft_ssb": _aircraft, "cars_ssb": _cars_in_makers_order}


def _holds(folder: Path, name: str) -> bool:
    return any(
        all(any(map(Path.is_file, folder.glob(pattern))) for pattern in sign.split()) for sign in DATA_SETS[name].signs
    )


def _read(name: str, folder: Path, source: Source, asked: str = "") -> None:
    try:
        with _linked(folder, DATA_SETS[name].folder) as link:
            _SSB_READERS.get(asked, DATA_SETS[name].read)(folder, link, source)
    except (OSError, RuntimeError, ValueError, LookupError, tarfile.TarError) as error:
        absent = getattr(error, "filename", None)
        problem = f"it lacks {Path(absent).name}" if absent else error
        raise TaxoscopeError(
            f"{folder} looks like the data set {name}, but cannot be read: {problem}. "
            "Unpack all of it again; docs/papers.md lists its files."
        ) from None


def read_if_data_set(folder: Path, source: Source) -> bool:
    """Read `folder`, or the one data set that was unpacked into it."""
    found = [(name, folder) for name in DATA_SETS if _holds(folder, name)]
    found = found or [
        (name, folder / kind.folder) for name, kind in DATA_SETS.items() if _holds(folder / kind.folder, name)
    ]
    if len(found) > 1:
        raise TaxoscopeError(f"{folder} holds {' and '.join(name for name, _ in found)}. Give the folder of one.")
    if found:
        say(f"Reading {found[0][1]} as the data set {found[0][0]}.")
        _read(*found[0], source)
    return bool(found)


def addresses(name: str) -> list[tuple[str, str | None]]:
    """Each archive's URL and MD5 sum. They are all that is read of torchvision's private names."""
    reader = _torchvision(str(DATA_SETS[name].downloader))
    if name == "pets":
        return list(reader._RESOURCES)
    return [(reader._URL, None)] if name == "aircraft" else [(reader.url, reader.tgz_md5)]


def _download(name: str, folder: Path, remedy: str) -> None:
    """From torchvision's addresses. Its own downloader has no timeout, cannot resume, and unpacks in place."""
    from .archives import Archive, install
    from .download import Refused, Transient, WrongFile

    archives = [Archive(url, md5, folder.name if name == "pets" else "") for url, md5 in addresses(name)]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_name(f".{folder.name}.lock")):
            if not _holds(folder, name):  # another job may have fetched it meanwhile
                install(archives, folder)
    except Transient as error:
        raise TaxoscopeError(f"Cannot download {name}: {error}. The same command resumes. Or: {remedy}") from None
    except (OSError, Refused, WrongFile, tarfile.TarError) as error:
        raise TaxoscopeError(f"Cannot download {name}: {error}. {remedy}") from None


def read_dataset(asked: str, source: Source) -> None:
    if asked == "digits":
        return _digits(source)
    if asked not in (names := [*DATA_SETS, *_SSB_READERS]):
        raise TaxoscopeError(f"There is no dataset:{asked}. Use digits, {', '.join(names)}, or give a folder.")
    name = asked.removesuffix("_ssb")
    root = Path(os.environ.get("TAXOSCOPE_DATASETS", Path.home() / ".cache/taxoscope/datasets"))
    folder, downloader = root / DATA_SETS[name].folder, DATA_SETS[name].downloader
    remedy = f"Fetch it from its makers and unpack it as {folder}, or give `pack` its folder."
    if not _holds(folder, name):
        if not downloader:
            raise TaxoscopeError(f"dataset:{asked} cannot be downloaded for you. {remedy}")
        _download(name, folder, remedy)
    _read(name, folder, source, asked)
