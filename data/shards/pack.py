"""From any source to a folder of shards, which appears whole or not at all."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...console import say, warn
from ...errors import TaxoscopeError
from ...storage import locked, write_json
from ..ids import UNLABELLED, Ids
from ..lists import packaged
from ..randomness import hashes, key
from ..sources.classes import LEFT_OUT, choose_classes
from ..sources.labels import read_labels
from ..sources.source import Source
from ..sources.summary import announce_classes
from ..taxonomy import Taxonomy
from . import manifest
from .opening import open_source, report_unreadable
from .pool import Pool
from .writing import cut_up, write_shards


def _deal(source: Source, folder: Path) -> dict[Path, Ids]:
    """Mix each split's classes, and cut it into shards."""
    shards: dict[Path, Ids] = {}
    for split in ("train", "test"):
        part = np.flatnonzero((source.held_out == (split == "test")) & (source.labels != LEFT_OUT))
        part = part[hashes(key("pack", split), np.arange(len(part))).argsort()]
        shards |= {folder / f"{split}-{number:06d}.tar": images for number, images in enumerate(cut_up(part))}
    return shards


def _warn_of_conflicts(index: np.ndarray, path_of: Callable[[int], str], classes: list[str]) -> None:
    labelled = np.flatnonzero(index["label"] != UNLABELLED)
    order = labelled[index["digest"][labelled].argsort()]
    same = np.flatnonzero((np.diff(index["digest"][order]) == 0) & (np.diff(index["label"][order]) != 0))
    pairs = sorted(
        " and ".join(sorted(f"{path_of(image)} ({classes[index['label'][image]]})" for image in order[at : at + 2]))
        for at in same[:20]
    )
    if pairs:
        warn(f"{len(same):,} pairs of identical images have different labels:" + "".join(f"\n  {p}" for p in pairs))


def _own_tree(source: Source, classes: list[str]) -> Taxonomy | None:
    if not source.edges:
        return None
    tree = Taxonomy(source.edges, "It").spelled_as(classes)
    try:
        tree.ending_at(classes)
    except TaxoscopeError as error:
        warn(f"the shards' tree is left out. {error}")
        return None
    return tree


def write_folder(
    folder: Path,
    source: Source,
    listed: Path | None,
    tree: Taxonomy | None,
    max_side: int | None,
    skip_bad: bool,
    record: object = manifest.NAME,
    pool: Pool | None = None,
) -> manifest.Manifest:
    """Fill an empty folder. `listed` is a file of the classes to keep, and `record` where the skipped are listed.

    Images that `pool` has are not written again.
    """
    classes = choose_classes(source, listed)
    tree = tree.spelled_as(classes) if tree else _own_tree(source, classes)
    if tree:
        tree.ending_at(classes)  # refuses a class that is not a leaf
    dealt = _deal(source, folder)
    images = np.concatenate(list(dealt.values()))
    written = pool.write(folder, images, classes, max_side) if pool else write_shards(source, dealt, classes, max_side)
    bad = {source.item(image).path: reason for image, reason in written.unreadable.items()}
    report_unreadable(bad, len(images), skip_bad, record)
    images = images[~np.isin(images, list(written.unreadable))]
    np.save(folder / "index.npy", written.rows, allow_pickle=False)
    with (folder / "paths.jsonl").open("w") as file:
        file.writelines(json.dumps(source.item(image).path) + "\n" for image in images)
    _warn_of_conflicts(written.rows, lambda image: source.item(images[image]).path, classes)
    test = int(source.held_out[images].sum())
    packed = manifest.Manifest(
        format=manifest.POOLED if pool else manifest.FORMAT,
        classes=classes,
        counts={"train": len(images) - test, "test": test},
        longest_side=max(written.sides),
        index=manifest.StoredFile.of(folder / "index.npy"),
        paths=manifest.StoredFile.of(folder / "paths.jsonl"),
        shards=written.files,
        taxonomy=tree.edges if tree else None,
        skipped=dict(sorted(bad.items())),
    )
    write_json(folder / manifest.NAME, packed.model_dump())
    return packed


def pack(
    name: str,
    out: Path,
    labels: Path | None = None,
    taxonomy: Path | None = None,
    classes: Path | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
    label_level: int | None = None,
) -> None:
    if max_side is not None and max_side < 1:
        raise TaxoscopeError(f"--max-side is {max_side}. Give a number of pixels, such as 512.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TaxoscopeError(f"{out} already exists, and pack overwrites nothing. Choose a new folder.")
    tree = Taxonomy.named(str(taxonomy)) if taxonomy else None
    listed = packaged(str(classes), "{}.txt") if classes else None
    target = out.resolve()
    work = target.with_name(f".{target.name}.packing")
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", busy=f"Another pack is writing {out}. Wait for it, or choose a new folder."):
        try:
            shutil.rmtree(work / "shards", ignore_errors=True)  # what a killed pack left
            (work / "shards").mkdir()
            with open_source(name, work, "pack", label_level) as source:
                if labels:
                    read_labels(source, labels, Path(name))
                announce_classes(source)
                packed = write_folder(work / "shards", source, listed, tree, max_side, skip_bad)
            (work / "shards").rename(target)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    say(
        f"Packed {packed.counts['train']:,} training and {packed.counts['test']:,} test images "
        f"of {len(packed.classes):,} classes into {out}.{source.note()}"
    )
    if not packed.classes:
        warn("no image is labelled. Labels come from class folders, from --labels, or in a tar from .cls members.")
