"""A round's answers in the formats of other programs. See docs/export.md."""

from pathlib import Path

from ...console import say
from ...errors import TaxoscopeError
from ...records.rounds import DiscoveryRun
from . import coco, fiftyone, folders, xmp
from .album import open_album


def _require_clear_of(run: DiscoveryRun, out: Path) -> None:
    """`out` may lie in the run's folder, under a name that no round uses."""
    place, run = out.resolve(), DiscoveryRun(run.home.folder.resolve())
    own = (*run.reserved, run.rounds, run.staging)
    if place == run.folder or any(map(place.is_relative_to, own)):
        raise TaxoscopeError(f"{out} belongs to the run. Choose another name, such as {run.folder / 'export'}.")


def export_answers(run: DiscoveryRun, out: Path, kind: str, photos: str | Path | None, copy: bool) -> None:
    run.require_round(f"--format {kind}")
    _require_clear_of(run, out)
    album = open_album(run, photos)
    if kind == "folders":
        folders.write(album, out, copy)
    elif kind == "fiftyone":
        fiftyone.write(album, out, copy)
    elif kind == "xmp":
        xmp.write(album, out)
    else:
        coco.write(album, out)
    categories = {photo.answer["category"] for photo in album.photos}
    say(f"Exported the answers for {len(album.photos):,} photos in {len(categories):,} categories.")
