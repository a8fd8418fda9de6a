"""Making the index that lets other people's tars be read where they lie."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from ...console import say
from ...errors import NewerFormat, Stopped, TaxoscopeError
from ...storage import checksum, locked, refresh, write_json
from ...urls import is_url
from ..sources.classes import LEFT_OUT
from ..sources.levels import find_levels
from ..sources.patterns import file_name, find_archives, is_parquet, shown
from ..sources.source import Source
from ..sources.summary import announce_classes
from ..taxonomy import Taxonomy
from . import manifest
from .archive import Archive, look_at
from .describing import classes_and_tree, describe, leave_out_unreadable
from .in_place import Changed, require_unchanged
from .listing import Listed, Listings
from .opening import scratch_source
from .reading import read_manifest
from .workers import ALONE, Team

_PACK_THEM = "Run `taxoscope pack` on them, without --in-place, and use the folder that it writes."


def names_tars(data: str) -> bool:
    """Tell whether `data` names other people's files, rather than a folder that `pack` wrote, even a damaged one."""
    if not is_url(data) and any(os.path.exists(f"{data}/{name}") for name in ("index.npy", "paths.jsonl")):
        return False
    return bool(find_archives(data))


def is_read_in_place(data: str) -> bool:
    """Tell whether `data` names tars, or an index of tars on this file system, so that opening it may take work."""
    if names_tars(data):
        return True
    with suppress(OSError, TaxoscopeError):  # opening it reports that
        return isinstance(read_manifest(Path(data, manifest.NAME).read_bytes(), data), manifest.InPlaceManifest)
    return False


def _refuse_compressed(location: str) -> None:
    raise TaxoscopeError(
        f"{location} is compressed, so it cannot be read in place. Decompress the tars, or copy them: {_PACK_THEM}"
    )


def plain_tars(pattern: str) -> list[str]:
    """Return the tars that `pattern` names, unless their names show that they cannot be read in place."""
    if not (addresses := find_archives(pattern)):
        raise TaxoscopeError(f"{shown(pattern)} holds no tars, and only tars can be read in place. {_PACK_THEM}")
    for address in addresses:
        if is_parquet(address):
            raise TaxoscopeError(f"{shown(address)} is Parquet, and only tars can be read in place. {_PACK_THEM}")
        if not file_name(address).casefold().endswith(".tar"):
            _refuse_compressed(shown(address))
    return addresses


def _add_samples(listings: Listings, source: Source, obey: Callable[[], None] = ALONE.obey) -> list[Listed]:
    listed = listings.add_to(source, spool=False, obey=obey)
    if not source:
        raise TaxoscopeError(
            f"{listings.archives[0].location} and any other tars hold no images. Give tars with members such as "
            "KEY.jpg and KEY.cls."
        )
    return listed


def list_in_place(archives: list[Archive], source: Source, label_key: str | None) -> list[Listed]:
    """Add the samples of `archives` to `source`, on all cores. Every image is decoded, so that bad ones show now."""
    (listings := Listings(archives, source.scratch / "listings", label_key, decode=True)).complete()
    return _add_samples(listings, source)


def write_index(
    folder: Path,
    home: Path,
    source: Source,
    listed: list[Listed],
    label_key: str | None,
    class_list: Path | None = None,
    tree: Taxonomy | None = None,
    skip_bad: bool = False,
    remedy: str | None = None,
) -> manifest.Manifest:
    """Write the index and the manifest into `folder`, which will be called `home`. Training images come first."""
    for part in listed:
        if not part.seekable:
            _refuse_compressed(part.archive.location)
    classes, tree = classes_and_tree(source, class_list, tree)
    images = np.flatnonzero(source.labels != LEFT_OUT)
    images = images[source.held_out[images].argsort(kind="stable")]
    images, skipped = leave_out_unreadable(source, images, {}, skip_bad, manifest.NAME, remedy)
    rows, index = np.concatenate([part.rows for part in listed])[images], np.empty(len(images), manifest.IN_PLACE_INDEX)
    for column in ("offset", "size", "digest", "plain"):
        index[column] = rows[column]
    index["shard"] = np.repeat(np.arange(len(listed)), [len(part.rows) for part in listed])[images]
    index["label"] = source.labels[images]
    tars = [
        manifest.IndexedTar(location=tar.location, split=tar.split, size=tar.size, mark=tar.mark, fingerprint=hashed)
        for tar, hashed in ((part.archive, part.fingerprint) for part in listed)
    ]
    source.levels = find_levels(source, (), {})
    common = describe(folder, source, images, index, classes, tree, int(rows["side"].max()), skipped)
    indexed = manifest.InPlaceManifest(**common, tars=tars, label_key=label_key, folder=str(home.resolve()))
    write_json(folder / manifest.NAME, indexed.model_dump())
    return indexed


def stored_index(folder: Path) -> manifest.InPlaceManifest | None:
    """Return the manifest of the index in `folder`, if that is whole."""
    try:
        found = read_manifest((folder / manifest.NAME).read_bytes(), str(folder))
        whole = all(checksum(folder / file.name) == file.sha256 for file in (found.index, found.paths))
    except (NewerFormat, Stopped):
        raise
    except (FileNotFoundError, TaxoscopeError):
        return None
    return found if whole and isinstance(found, manifest.InPlaceManifest) else None


def _gather(listings: Listings, folder: Path, pattern: str, label_key: str | None, obey: Callable[[], None]) -> None:
    key = f" --label-key {label_key}" if label_key else ""
    remedy = (
        f"Repair them, or run `taxoscope pack --in-place --skip-bad{key} '{shown(pattern)}' OUT` and use --data OUT"
    )
    with scratch_source() as source:
        listed = _add_samples(listings, source, obey)
        announce_classes(source)
        (folder / manifest.NAME).unlink(missing_ok=True)
        counts = write_index(folder, folder, source, listed, label_key, remedy=remedy).counts
        say(
            f"Indexed {counts['train']:,} training and {counts['test']:,} test images in {len(listed):,} tars, "
            f"which are read where they lie.{source.note()}"
        )
    shutil.rmtree(folder / "listings", ignore_errors=True)


def ensure_index(pattern: str, folder: Path, label_key: str | None, team: Team = ALONE, fixed: bool = False) -> None:
    """Leave in `folder` an index of the tars as they are now. If it is `fixed`, tars that differ are refused."""
    archives = look_at(plain_tars(pattern), team, expected=fixed)

    def is_indexed() -> bool:
        found = stored_index(folder)
        return found is not None and found.label_key == label_key

    def hold() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(folder / "lock", f"Another job is indexing in {folder}. Wait for it, or stop it."))

    if team.on_first(is_indexed):
        refresh(folder)
        stored = read_manifest((folder / manifest.NAME).read_bytes(), str(folder))
        assert isinstance(stored, manifest.InPlaceManifest)
        with suppress(*() if fixed else (Changed,)):
            return require_unchanged(stored, archives, team)
    with ExitStack() as stack:
        team.on_first(hold)
        (listings := Listings(archives, folder / "listings", label_key, decode=True)).complete(team)
        team.on_first(lambda: _gather(listings, folder, pattern, label_key, team.obey))
    refresh(folder)
