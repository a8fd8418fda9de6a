"""A user's own table of labels, which follows its photos when they move and goes on into later rounds."""

from pathlib import Path

from ..console import warn
from ..data.ids import UNLABELLED
from ..data.sources.camera_traps import Labelled
from ..data.sources.labels import forget_labels, plain_path, read_labels
from ..data.sources.tables import read_records, tidy
from ..errors import some
from ..records.run import Run
from .identity import Past, Photos

OwnLabels = list[tuple[str, str, str]]  # path, label and content, which is empty for a photo that has not been seen


def _carry_on(now: Photos, stored: Path) -> OwnLabels:
    source, rows = now.source, OwnLabels()
    forget_labels(source)
    for _, cells in read_records(stored, ("path", "label"), ("path", "label", "content")):
        path, label, content = cells.values()
        if not content and (photo := now.at(path)):
            content = photo.content
        if label and not source.no_class(label) and (images := now.copies(content)):
            here = [image for image in images if source.item(image).path == path]
            source.labels[here or [image for image in images if source.labels[image] == UNLABELLED][:1]] = (
                source.number(label)
            )
        rows.append((path, label, content))
    return rows


def _read(now: Photos, root: Path, table: Path, pasts: list[Past]) -> OwnLabels:
    absent = OwnLabels()

    def moved(row: Labelled) -> list[int]:
        path = plain_path(row.paths[0])
        photo = next((past.photo(path) for past in pasts if past.has(path)), None)
        images = now.copies(photo.content)[:1] if photo else []
        if row.label and not images:
            absent.append((path, row.label, photo.content if photo else ""))
        return images

    read_labels(now.source, table, root, moved)
    names = list(now.source.names)
    labelled = ((image, names[label]) for image, label in enumerate(now.source.labels) if label != UNLABELLED)
    return [(now.source.item(image).path, name, now.contents[image]) for image, name in labelled] + absent


def _warn_of_sorting(now: Photos, folders: list[str], last: Past) -> None:
    """Beside a table, folders may be sites or dates. So a move into one is pointed out, and not taken as a label."""
    names, moved = [*now.source.names, ""], []
    for image, folder in enumerate(folders):
        if folder and folder != names[now.source.labels[image]]:
            before = [[tidy(part) for part in path.split("/")] for path in last.paths([image])]
            if all(folder not in parts for parts in before) and (before or folder in names):
                moved.append(folder)
    if moved:
        warn(
            f"{len(moved):,} photos have been put into the folders {some(sorted({*moved}))}. That does not label them, "
            "since this run's labels come from a table. Add them to it, or give --labels none to go by the folders."
        )


def label_by_table(now: Photos, root: Path, table: Path | None, run: Run, pasts: list[Past], kept: bool) -> OwnLabels:
    """By `table`, or else by the run's copy of the last. `kept` says that this command did not name it."""
    names = [*now.source.names, ""]
    folders = [names[label] for label in now.source.labels]
    labels = _read(now, root, table, pasts) if table else _carry_on(now, run.table_file)
    if kept and (last := next((past for past in pasts if past.run.photos.exists()), None)):
        _warn_of_sorting(now, folders, last)
    return labels
