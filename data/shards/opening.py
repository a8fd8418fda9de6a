"""The one way in for `pack`, `discover` and `predict`: from whatever was named to a `Source`."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from ...console import warn
from ...errors import TaxoscopeError
from ...urls import is_url
from ..sources.datasets import read_dataset, read_if_data_set
from ..sources.folders import Purpose, read_folder
from ..sources.patterns import find_archives, shown
from ..sources.source import Item, Source
from . import manifest
from .archive import look_at
from .listing import Listed, Listings
from .reading import Shards


def is_shards(name: str) -> bool:
    if is_url(name):
        return not find_archives(name)
    return (Path(name) / manifest.NAME).is_file() and (Path(name) / "index.npy").is_file()


def _read_shards(shards: Shards, source: Source) -> None:
    if shards.tars and shards.tars.remote:
        raise TaxoscopeError(f"{shards.location} is an index of remote tars. Give the tars' own URLs instead.")
    shards.tars.check() if shards.tars else shards.verify()
    source.order, names = shards.manifest.classes, [*shards.manifest.classes, None]
    source.edges, source.levels = shards.manifest.taxonomy or (), shards.manifest.levels
    files = shards.tars.locations if shards.tars else [shards.place_of(file) for file in shards.manifest.shards]
    for image, (path, row) in enumerate(zip(shards.paths(), shards.index, strict=True)):
        shard, offset, size, label, *_ = row.item()
        item = Item(path, files[shard], offset, size)
        source.add(item, names[label], "train" if image < shards.manifest.counts["train"] else "test")


def _read_files(name: str, source: Source, purpose: Purpose, level: int | None) -> None:
    """Read anything but tars and Parquet."""
    path, whole = Path(name), purpose == "predict"
    if name.startswith("dataset:"):
        read_dataset(name.removeprefix("dataset:").casefold(), source)
    elif is_shards(name):
        if is_url(name):
            raise TaxoscopeError(
                f"Of what lies behind a URL, this reads only tars and Parquet files. Download {shown(name)} first, or "
                "name its files, as in URL/train-{000000..000009}.tar."
            )
        _read_shards(Shards(name), source)
    elif not is_url(name) and path.is_dir() and (whole or level or not read_if_data_set(path, source)):
        read_folder(path, source, purpose, level)
    elif whole and path.is_file() and not find_archives(name):
        source.add(Item(path.name, name), None, "train")


def read_source(
    name: str, source: Source, purpose: Purpose, level: int | None = None, label_key: str | None = None
) -> list[Listed]:
    """Fill `source`, and return the tars or Parquet files that it was filled from, if any.

    Only for `pack` may some of their images be left where `Item.read` cannot reach them.
    """
    if level is not None and level < 1:
        raise TaxoscopeError(f"--label-level is {level}. Give the depth of the class folders, where 1 is the top.")
    if level and (is_url(name) or is_shards(name) or Path(name).is_file() or name.startswith("dataset:")):
        raise TaxoscopeError(f"--label-level is for a folder of images, and {shown(name)} is none. Leave it out.")
    if label_key is None:
        _read_files(name, source, purpose, level)
    elif is_shards(name) or not find_archives(name):
        raise TaxoscopeError(
            f"--label-key is for other people's tars or Parquet files, and {shown(name)} is neither. Leave it out."
        )
    listed = []
    if not source and (addresses := find_archives(name)):
        source.ignored.clear()
        (listings := Listings(look_at(addresses), source.scratch / "listings", label_key, decode=False)).complete()
        listed = listings.add_to(source, spool=purpose != "pack")
    if not source:
        problem = "holds no images" if addresses or Path(name).exists() else "does not exist"
        raise TaxoscopeError(
            f"{shown(name)} {problem}. Give a folder of images, WebDataset tars, Parquet files or dataset:NAME."
        )
    return listed


@contextmanager
def scratch_source(scratch: Path | None = None, keep: Collection[str] = ()) -> Iterator[Source]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder, closing(Source(Path(folder), keep)) as source:
        yield source


@contextmanager
def open_source(
    name: str,
    scratch: Path | None = None,
    purpose: Purpose = "pack",
    label_level: int | None = None,
    label_key: str | None = None,
    keep: Collection[str] = (),
) -> Iterator[Source]:
    """Prediction takes every image of a folder, or a single file."""
    with scratch_source(scratch, keep) as source:
        read_source(name, source, purpose, label_level, label_key)
        yield source


def report_unreadable(
    reasons: Mapping[str, str], images: int, skip_bad: bool, record: object = None, remedy: str | None = None
) -> None:
    """List every unreadable image at once, as an error or, with `skip_bad`, as a warning."""
    listing = "".join(f"\n  {path}: {reason}" for path, reason in sorted(reasons.items()))
    if len(reasons) == images or (reasons and not skip_bad):
        remedy = "Repair them" if skip_bad else remedy or "Repair or remove them, or pass --skip-bad"
        raise TaxoscopeError(f"Cannot read {len(reasons):,} of {images:,} images. {remedy}.{listing}")
    if reasons:
        warn(f"skipped {len(reasons):,} unreadable images{f', which {record} records' if record else ''}.{listing}")
