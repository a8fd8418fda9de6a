"""The one way in for `pack`, `discover` and `predict`: from whatever was named to a `Source`."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from ...console import warn
from ...errors import TaxoscopeError
from ...urls import is_url, without_secrets
from ..sources.datasets import read_dataset, read_if_data_set
from ..sources.folders import Purpose, read_folder
from ..sources.source import Item, Source
from ..sources.tars import find_tars, read_tars
from . import manifest
from .reading import Shards


def is_shards(name: str) -> bool:
    return is_url(name) or ((Path(name) / manifest.NAME).is_file() and (Path(name) / "index.npy").is_file())


def _read_shards(shards: Shards, source: Source) -> None:
    shards.verify()
    source.order, names = shards.manifest.classes, [*shards.manifest.classes, None]
    source.edges = shards.manifest.taxonomy or ()
    files = [shards.place_of(file) for file in shards.manifest.shards]
    for image, (path, row) in enumerate(zip(shards.paths(), shards.index, strict=True)):
        shard, offset, size, label, _ = row.item()
        item = Item(path, files[shard], offset, size)
        source.add(item, names[label], "train" if image < shards.manifest.counts["train"] else "test")


def _read(name: str, source: Source, purpose: Purpose, level: int | None) -> None:
    if level is not None and level < 1:
        raise TaxoscopeError(f"--label-level is {level}. Give the depth of the class folders, where 1 is the top.")
    if level and (is_shards(name) or Path(name).is_file() or name.startswith("dataset:")):
        raise TaxoscopeError(f"--label-level is for a folder of images, and {name} is none. Leave it out.")
    if name.startswith("dataset:"):
        return read_dataset(name.removeprefix("dataset:").casefold(), source)
    if is_url(name):
        raise TaxoscopeError(f"This reads local files only. Download {without_secrets(name)} first.")
    if is_shards(name):
        return _read_shards(Shards(name), source)
    path, whole = Path(name), purpose == "predict"
    if path.is_dir() and (whole or level or not read_if_data_set(path, source)):
        read_folder(path, source, purpose, level)
    if not source and (tars := find_tars(name)):
        source.ignored.clear()
        read_tars(tars, source)
    elif whole and path.is_file():
        source.add(Item(path.name, name), None, "train")
    if not source:
        problem = "holds no images" if path.exists() else "does not exist"
        raise TaxoscopeError(f"{name} {problem}. Give a folder of images, WebDataset tars or dataset:NAME.")


@contextmanager
def scratch_source(scratch: Path | None = None) -> Iterator[Source]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, closing(Source(Path(folder))) as source:
        yield source


@contextmanager
def open_source(
    name: str, scratch: Path | None = None, purpose: Purpose = "pack", label_level: int | None = None
) -> Iterator[Source]:
    """Prediction takes every image of a folder, or a single file."""
    with scratch_source(scratch) as source:
        _read(name, source, purpose, label_level)
        yield source


def report_unreadable(reasons: Mapping[str, str], images: int, skip_bad: bool, record: object = None) -> None:
    """List every unreadable image at once, as an error or, with `skip_bad`, as a warning."""
    listing = "".join(f"\n  {path}: {reason}" for path, reason in sorted(reasons.items()))
    if len(reasons) == images or (reasons and not skip_bad):
        remedy = "Repair them" if skip_bad else "Repair or remove them, or pass --skip-bad"
        raise TaxoscopeError(f"Cannot read {len(reasons):,} of {images:,} images. {remedy}.{listing}")
    if reasons:
        warn(f"skipped {len(reasons):,} unreadable images{f', which {record} records' if record else ''}.{listing}")
