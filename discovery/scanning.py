"""Finding a folder's photos, their contents, and the labels that their folders or the user's own table give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.ids import UNLABELLED
from ..data.shards import Shards
from ..data.shards.derived import derived
from ..data.shards.opening import open_source
from ..data.shards.pool import Pool
from ..data.sources.camera_traps import Labelled
from ..data.sources.columns import ColumnNames
from ..data.sources.content import content_hash, content_key
from ..data.sources.finder import Finder, plain_path
from ..data.sources.labels import forget_labels, read_labels
from ..data.sources.source import Source
from ..data.sources.tables import read_records, tidy
from ..errors import TaxoscopeError, some
from ..records.round_files import Options
from ..records.rounds import DiscoveryRun

UNREADABLE = "unreadable"  # in place of a content
LABEL_COLUMNS = ("path", "label", "content")  # of the run's copy of the user's table


class Scan(NamedTuple):
    """Lists have an entry for each photo."""

    root: Path
    paths: list[str]
    contents: list[str]
    labels: list[str] | None  # None if they were not read


def labels_of(source: Source) -> list[str]:
    names = [*source.names, ""]
    return [names[label] for label in source.labels.tolist()]


@contextmanager
def scanning(name: str, run: DiscoveryRun, options: Options, scratch: Path | None) -> Iterator[tuple[Pool, Scan]]:
    with open_source(name, scratch, "discover", options.label_level, options.label_key, options.keep_classes) as source:
        pool = Pool(run.shared, source)
        contents = [content_key(hashes.content) if hashes else UNREADABLE for hashes in pool.hashes]
        yield pool, Scan(Path(name), list(source.paths()), contents, labels_of(source))


def rescan(run: DiscoveryRun, folder: Path) -> Scan:
    """Return where a run's photos lie now. Beside a table of labels, their folders say nothing."""
    options = Options.load(run.options_file) if run.options_file.exists() else Options()
    with scanning(str(folder), run, options, None) as (_, scan):
        return scan if options.labels is None else scan._replace(labels=None)


def scan_shards(shards: Shards) -> Scan:
    def content(stored: bytes) -> bytes:
        return content_key(content_hash(stored)).encode()

    names, keys = [*shards.manifest.classes, ""], derived(shards, np.arange(len(shards.index)), "contents-1", content)
    labels = [names[label] for label in shards.index["label"].tolist()]
    return Scan(Path(shards.location), list(shards.paths()), [key.decode() for key in keys], labels)


def label_by_table(
    source: Source, scan: Scan, table: Path | None, names: ColumnNames, copy: Path, earlier: Scan | None
) -> list[list[str]]:
    """Label `source` by the user's `table`, or else by the run's `copy` of it. Return the rows of the next copy.

    A row follows its photo, if that has moved since the copy was made or since the `earlier` round.
    """
    stored = [cells for _, cells in read_records(copy, LABEL_COLUMNS[:2], LABEL_COLUMNS)] if copy.exists() else []
    known = dict(zip(map(plain_path, earlier.paths), earlier.contents, strict=True)) if earlier else {}
    known |= {plain_path(row["path"]): row["content"] for row in stored if row["content"]}
    images, elsewhere = {content: image for image, content in enumerate(scan.contents)}, list[list[str]]()

    def moved(row: Labelled) -> list[int]:
        elsewhere.append([path := plain_path(row.paths[0]), row.label, content := known.get(path, "")])
        return [images[content]] if content in images else []

    if table:
        read_labels(source, table, scan.root, names, moved)
        rows = zip(scan.paths, labels_of(source), scan.contents, strict=True)
        return [list(row) for row in rows if row[1]] + [row for row in elsewhere if row[1]]
    forget_labels(source)
    find = Finder(source, scan.root)
    for row in stored:
        here = [image for image in find(row["path"]) if row["content"] in ("", scan.contents[image])]
        found = here if len(here) == 1 else [images[row["content"]]] if row["content"] in images else []
        if found and not source.no_class(row["label"]):
            source.labels[found[0]], row["content"] = source.number(row["label"]), scan.contents[found[0]]
    return [list(row.values()) for row in stored]


def refuse_sorting(by_folder: Scan, source: Source, earlier: Scan, table: Path) -> None:
    """Beside a table, folders may be classes, or else sites or dates. So a move into one is ambiguous."""
    before, moved = dict(zip(earlier.contents, earlier.paths, strict=True)), set[str]()
    names, paths = [*source.names, ""], set(earlier.paths)
    for image, folder in enumerate(by_folder.labels or ()):
        if folder and folder != names[source.labels[image]] and by_folder.paths[image] not in paths:
            was = before.get(by_folder.contents[image])
            unlabelled = source.labels[image] == UNLABELLED
            if folder not in map(tidy, was.split("/")) if was else folder in names and unlabelled:
                moved.add(folder)
    if moved:
        raise TaxoscopeError(
            f"Photos have been put into the folders {some(sorted(moved))}, but this run's labels come from a table. "
            f"If the folders name classes, give --labels none, or add the photos to the table. If not, give "
            f"--labels {table}."
        )
