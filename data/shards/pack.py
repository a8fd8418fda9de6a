"""From any source to a folder of shards, which appears whole or not at all."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ...console import say, warn
from ...errors import Stopped, TaxoscopeError, Unreachable
from ...storage import locked, write_json
from ..ids import Ids
from ..lists import packaged
from ..randomness import hashes, key
from ..sources.classes import LEFT_OUT
from ..sources.columns import ColumnNames
from ..sources.labels import ANY_COLUMNS, read_labels
from ..sources.levels import find_levels
from ..sources.patterns import shown
from ..sources.source import Source
from ..sources.summary import announce_classes
from ..taxonomy import Taxonomy
from . import manifest
from .archive import look_at
from .describing import classes_and_tree, describe, leave_out_unreadable
from .indexing import list_in_place, plain_tars, write_index
from .opening import read_source, scratch_source
from .pool import Pool
from .writing import Work, cut_up, write_shards


def _deal(source: Source, wanted: np.ndarray, folder: Path) -> dict[Path, Ids]:
    """Mix each split's classes, and cut it into shards."""
    shards: dict[Path, Ids] = {}
    for split in ("train", "test"):
        part = np.flatnonzero((source.held_out == (split == "test")) & wanted)
        part = part[hashes(key("pack", split), np.arange(len(part))).argsort()]
        shards |= {folder / f"{split}-{number:06d}.tar": images for number, images in enumerate(cut_up(part))}
    return shards


def write_folder(
    folder: Path,
    source: Source,
    listed: Path | None,
    tree: Taxonomy | None,
    max_side: int | None,
    skip_bad: bool,
    record: object = manifest.NAME,
    pool: Pool | None = None,
    work: Work | None = None,
) -> manifest.Manifest:
    """Fill a folder. `listed` is a file of the classes to keep, and `record` where the skipped are listed.

    Images that `pool` has are not written again, and neither are shards that `work` has a receipt for.
    """
    classes, tree = classes_and_tree(source, listed, tree)
    wanted, is_bad = source.labels != LEFT_OUT, np.isin(np.arange(len(source)), list(source.problems))
    dealt, bad = _deal(source, wanted & ~is_bad, folder), np.flatnonzero(wanted & is_bad)
    if not dealt or (len(bad) and not skip_bad):  # this refuses them now, and not after hours of packing
        leave_out_unreadable(source, np.flatnonzero(wanted), {}, skip_bad, record)
    for left_over in set(folder.glob("*.tar")) - dealt.keys() if work else ():
        left_over.unlink()
    images = np.concatenate(list(dealt.values()))
    if pool:
        written = pool.write(folder, images, classes, max_side)
    else:
        source.levels = find_levels(source, images.tolist(), source.levels)
        written = write_shards(source, dealt, classes, max_side, work)
    images, skipped = leave_out_unreadable(source, np.append(images, bad), written.unreadable, skip_bad, record)
    common = describe(folder, source, images, written.rows, classes, tree, max(written.sides), skipped)
    packed = manifest.Manifest(format=manifest.POOLED if pool else manifest.FORMAT, shards=written.files, **common)
    write_json(folder / manifest.NAME, packed.model_dump())
    return packed


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `out`. It outlasts an interruption or a failure, if it holds finished work."""
    work = out.resolve().with_name(f".{out.resolve().name}.packing")
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", busy=f"Another pack is writing {out}. Wait for it, or choose a new folder."):
        keep = False
        try:
            (work / "shards").mkdir(exist_ok=True)
            for partial in work.glob("shards/.*.partial"):
                partial.unlink()
            yield work
        except BaseException as error:
            refused = isinstance(error, TaxoscopeError) and error.status == 2 and not isinstance(error, Unreachable)
            keep = not refused and any(work.rglob("*.json"))
            if isinstance(error, Stopped):
                raise Stopped(f"Stopped before {out} was complete. The same command resumes.") from None
            raise
        finally:
            if not keep:
                shutil.rmtree(work, ignore_errors=True)
    if not keep:
        shutil.rmtree(work, ignore_errors=True)  # on NFS the open lock kept the folder


def _check_options(out: Path, max_side: int | None, label_level: int | None, in_place: bool) -> None:
    if max_side is not None and max_side < 1:
        raise TaxoscopeError(f"--max-side is {max_side}. Give a number of pixels, such as 512.")
    if in_place and max_side is not None:
        raise TaxoscopeError("--in-place writes no images, so --max-side cannot shrink them. Leave one out.")
    if in_place and label_level is not None:
        raise TaxoscopeError("--label-level is for a folder of images, and --in-place for tars. Leave one out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TaxoscopeError(f"{out} already exists, and pack overwrites nothing. Choose a new folder.")


def pack(
    name: str,
    out: Path,
    labels: Path | None = None,
    taxonomy: Path | None = None,
    classes: Path | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
    label_level: int | None = None,
    label_key: str | None = None,
    in_place: bool = False,
    columns: ColumnNames = ANY_COLUMNS,
    keep: Collection[str] = (),
    dry_run: bool = False,
) -> None:
    _check_options(out, max_side, label_level, in_place)
    tree = Taxonomy.named(str(taxonomy)) if taxonomy else None
    class_list = packaged(str(classes), "{}.txt") if classes else None
    if columns != ANY_COLUMNS and not labels:
        raise TaxoscopeError("--path-column and --label-column are for the table of --labels. Give that too.")
    if dry_run:
        with scratch_source(keep=keep) as source:
            read_source(name, source, "pack", label_level, label_key)
            if labels:
                read_labels(source, labels, Path(shown(name)), columns)
            announce_classes(source)
            classes_and_tree(source, class_list, tree)
            return say(source.preview(source.labels != LEFT_OUT))
    with _work_folder(out) as work, closing(Source(work, keep)) as source:
        folder = work / "shards"
        if in_place:
            listed = list_in_place(look_at(plain_tars(name)), source, label_key)
        else:
            listed = read_source(name, source, "pack", label_level, label_key)
        if labels:
            read_labels(source, labels, Path(shown(name)), columns)
        announce_classes(source)
        if in_place:
            shutil.rmtree(folder)  # with the shards of a pack that was stopped before --in-place was given
            folder.mkdir()
            packed = write_index(folder, out, source, listed, label_key, class_list, tree, skip_bad)
        else:
            streamed = Work(work, [part for part in listed if part.streamed])
            packed = write_folder(folder, source, class_list, tree, max_side, skip_bad, work=streamed)
        folder.rename(out.resolve())
    say(
        f"{'Indexed' if in_place else 'Packed'} {packed.counts['train']:,} training and {packed.counts['test']:,} test "
        f"images of {len(packed.classes):,} classes into {out}.{source.note()}"
    )
    if in_place and shown(name) != name:
        warn("the index holds the URLs without their credentials. Put those in ~/.netrc, or give `train` the URLs.")
    if not packed.classes:
        warn(
            "no image is labelled. Labels come from class folders, from --labels, or in a tar from .cls members or "
            "the field that --label-key names."
        )
