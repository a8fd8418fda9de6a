"""From any source to a folder of shards, which appears whole or not at all."""

import shutil
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..console import say, warn
from ..errors import TaxoscopeError, some
from ..storage import locked, without_secrets, write_json
from . import manifest
from .chance import hashes, key
from .datasets import read_dataset
from .folders import read_folder, relabel
from .source import Item, Source
from .tables import read_classes
from .tars import find_tars, read_tars
from .taxonomy import Taxonomy
from .writing import write_shards


def _read(source: str, scratch: BinaryIO) -> Source:
    if source.startswith("dataset:"):
        return read_dataset(source.removeprefix("dataset:").casefold(), scratch)
    if "://" in source:
        raise TaxoscopeError(f"pack reads local files only. Download {without_secrets(source)} first.")
    if Path(source).is_dir() and (found := read_folder(Path(source))).items:
        return found
    if (tars := find_tars(source)) and (found := read_tars(tars, scratch)).items:
        return found
    problem = "holds no images" if Path(source).exists() else "does not exist"
    raise TaxoscopeError(f"{source} {problem}. Give a folder of images, WebDataset tars or dataset:NAME.")


def _choose_classes(source: Source, listed: Path | None) -> list[str]:
    """The class names in order. A list selects and orders them, or names labels that are numbers."""
    found = {item.label for item in source.items if item.label is not None}
    numbered = all(label.isdecimal() for label in found)
    if listed is None:
        return list(source.classes) or sorted(found, key=lambda name: (int(name) if numbered else 0, name))
    names = read_classes(listed)
    if found and numbered and found.isdisjoint(names) and max(map(int, found)) < len(names):
        source.items = [item._replace(label=item.label and names[int(item.label)]) for item in source.items]
        return names
    if missing := [name for name in names if name not in found]:
        raise TaxoscopeError(f"{listed} names classes that have no images: {some(missing)}. Remove or correct them.")
    kept = {None, *names}
    source.items = [item for item in source.items if item.label in kept]
    return names


def _deal(items: list[Item], folder: Path) -> dict[Path, list[Item]]:
    """Mix each split's classes, and cut it into shards of 100 to 1,000 images."""
    shards = {}
    for split in ("train", "test"):
        part = [item for item in items if item.split == split]
        order = hashes(key("pack", split), np.arange(len(part))).argsort()
        size = min(1000, max(100, -(-len(part) // 16)))
        for start in range(0, len(part), size):
            shards[folder / f"{split}-{start // size:06d}.tar"] = [part[i] for i in order[start : start + size]]
    return shards


def _fill(
    folder: Path,
    source: Source,
    classes: list[str],
    tree: Taxonomy | None,
    max_side: int | None,
    skip_bad: bool,
) -> manifest.Manifest:
    written = write_shards(_deal(source.items, folder), classes, max_side)
    bad = dict(sorted(pair for shard in written for pair in shard.unreadable.items()))
    listing = "".join(f"\n  {path}: {reason}" for path, reason in bad.items())
    if len(bad) == len(source.items) or (bad and not skip_bad):
        remedy = "Repair them" if skip_bad else "Repair or remove them, or pass --skip-bad"
        raise TaxoscopeError(f"Cannot read {len(bad):,} of {len(source.items):,} images. {remedy}.{listing}")
    if bad:
        warn(f"skipped {len(bad):,} unreadable images, which {manifest.NAME} records.{listing}")
    np.save(folder / "index.npy", np.concatenate([shard.rows for shard in written]), allow_pickle=False)
    packed = manifest.Manifest(
        classes=classes,
        counts={
            split: sum(len(shard.rows) for shard in written if shard.file.name.startswith(split))
            for split in ("train", "test")
        },
        longest_side=max(shard.longest_side for shard in written),
        index=manifest.StoredFile.of(folder / "index.npy"),
        shards=[shard.file for shard in written],
        taxonomy=tree.edges if tree else None,
        skipped=bad,
    )
    write_json(folder / manifest.NAME, packed.model_dump())
    return packed


def pack(
    source: str,
    out: Path,
    labels: Path | None = None,
    taxonomy: Path | None = None,
    classes: Path | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
) -> None:
    if max_side is not None and max_side < 1:
        raise TaxoscopeError(f"--max-side is {max_side}. Give a number of pixels, such as 512.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TaxoscopeError(f"{out} already exists, and pack overwrites nothing. Choose a new folder.")
    tree = Taxonomy.read(taxonomy) if taxonomy else None
    target = out.resolve()
    work = target.with_name(f".{target.name}.packing")
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", busy=f"Another pack is writing {out}. Wait for it, or choose a new folder."):
        try:
            shutil.rmtree(work / "shards", ignore_errors=True)  # what a killed pack left
            (work / "shards").mkdir()
            with (work / "spool").open("wb") as scratch:
                found = _read(source, scratch)
            if labels:
                relabel(found, labels, Path(source))
            names = _choose_classes(found, classes)
            if tree:
                tree.require(names)
            packed = _fill(work / "shards", found, names, tree, max_side, skip_bad)
            (work / "shards").rename(target)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    ignored = f" Ignored {found.ignored:,} files that are not images." if found.ignored else ""
    say(
        f"Packed {packed.counts['train']:,} training and {packed.counts['test']:,} test images "
        f"of {len(names):,} classes into {out}.{ignored}"
    )
