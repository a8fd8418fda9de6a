"""Finding the samples of many tars or Parquet files in parallel. Each file's listing is kept, so this resumes."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...console import progress, warn
from ...errors import TaxoscopeError, some
from ...storage import refresh, replacing
from ...urls import is_url
from ..sources.depth import joined
from ..sources.images import Unreadable, examine, image_extent
from ..sources.label_names import settle_labels
from ..sources.samples import Measure, Remarks, Sample
from ..sources.source import Item, Source
from .archive import Archive
from .manifest import digest
from .workers import ALONE, Advance, Team, in_parallel

FORMAT = 2
MEGABYTE = 2**20
ROWS = np.dtype([("offset", "<u8"), ("size", "<u4"), ("digest", "<u8"), ("side", "<u4"), ("plain", "?")])


class Listing(NamedTuple):
    samples: list[Sample]
    remarks: Remarks
    fingerprint: str  # of the samples' names, labels, places and bytes


class Listed(NamedTuple):
    """A file whose samples have been added to a `Source`."""

    archive: Archive
    first: int  # the source's number for its first image
    rows: np.ndarray  # of type `ROWS`
    fingerprint: str
    seekable: bool  # whether an image's bytes lie at its offset

    @property
    def streamed(self) -> bool:
        """Whether `pack` must read the file through for its images."""
        return is_url(self.archive.address) or not self.seekable


def _hashed(content: bytes) -> Measure:
    return Measure(len(content), digest(content), extent=image_extent(content))


def _decoded(content: bytes) -> Measure:
    try:
        return Measure(len(content), digest(content), *examine(content), extent=image_extent(content))
    except Unreadable as error:
        return Measure(len(content), digest(content), problem=str(error))


def read_listing(archive: Archive, label_key: str | None, decode: bool, advance: Advance) -> Listing:
    samples, remarks = archive.samples(label_key, _decoded if decode else _hashed, advance)
    facts = json.dumps([(path, label, offset, measure.digest) for path, label, offset, measure in samples])
    return Listing(samples, remarks, hashlib.sha256(facts.encode()).hexdigest())


def name_for(archive: Archive, *options: object) -> str:
    """Return a file name for what is known of this state of `archive`."""
    return hashlib.sha256(ascii((FORMAT, archive.location, archive.size, archive.mark, options)).encode()).hexdigest()


class Listings:
    """The listings of `archives`, as files in `folder`, which all ranks of a team must see."""

    def __init__(self, archives: list[Archive], folder: Path, label_key: str | None, decode: bool) -> None:
        self.archives, self._folder, self._label_key, self._decode = archives, folder, label_key, decode

    def _file(self, archive: Archive) -> Path:
        return self._folder / f"{name_for(archive, self._label_key, self._decode)}.json"

    def _write(self, archive: Archive, advance: Advance) -> None:
        samples, remarks, fingerprint = read_listing(archive, self._label_key, self._decode, advance)
        with replacing(self._file(archive)) as scratch:
            scratch.write_text(json.dumps([samples, dict(remarks) | {"fields": sorted(remarks.fields)}, fingerprint]))

    def complete(self, team: Team = ALONE) -> None:
        def missing() -> list[int]:
            self._folder.mkdir(parents=True, exist_ok=True)
            return [number for number, archive in enumerate(self.archives) if not self._file(archive).exists()]

        archives = [self.archives[number] for number in team.on_first(missing)]
        if team.size > 1:
            refresh(self._folder)
        names, total = [archive.location for archive in archives], sum(archive.size for archive in archives)
        in_parallel(
            "Indexing", names, lambda task, advance: self._write(archives[task], advance), total, team, MEGABYTE
        )
        if team.size > 1:
            refresh(self._folder)

    def _load(self, archive: Archive) -> Listing:
        with suppress(OSError, ValueError, TypeError):  # one that is lost or damaged is made again
            samples, remarks, fingerprint = json.loads(self._file(archive).read_bytes())
            samples = [Sample(path, label, offset, Measure(*measure)) for path, label, offset, measure in samples]
            return Listing(samples, Remarks(**remarks), fingerprint)
        return read_listing(archive, self._label_key, self._decode, lambda _: None)

    def add_to(self, source: Source, spool: bool, obey: Callable[[], None] = ALONE.obey) -> list[Listed]:
        """Add every sample. With `spool`, those that do not lie in a local file as they are get copied to one."""
        listed, doubts = [], _Doubts()
        with progress("Gathering samples", len(self.archives)) as show:
            for done, archive in enumerate(self.archives, 1):
                samples, remarks, fingerprint = self._load(archive)
                streamed, first, location = (
                    is_url(archive.address) or not remarks.seekable,
                    len(source),
                    archive.location,
                )
                if streamed and spool:
                    for (path, label, _, _), content in _with_contents(archive, samples):
                        source.spool(content, path, label, archive.split)
                else:
                    for path, label, offset, measure in samples:
                        source.add(Item(path, location, offset, measure.size), label, archive.split)
                source.containers[first] = location
                source.problems |= {first + n: s.measure.problem for n, s in enumerate(samples) if s.measure.problem}
                source.extent = joined(
                    [source.extent, *(sample.measure.extent for sample in samples if sample.measure.extent)]
                )
                source.ignored += remarks.ignored
                source.order = source.order or remarks.classes
                rows = np.array([(offset, *measure[:4]) for _, _, offset, measure in samples], ROWS)
                listed.append(Listed(archive, first, rows, fingerprint, remarks.seekable))
                doubts.add(location, remarks)
                show(done, "")
                obey()
        settle_labels(source, self.archives[0].location if len(self.archives) == 1 else "the data")
        doubts.report(self._label_key)
        return listed


def _with_contents(archive: Archive, samples: list[Sample]) -> Iterator[tuple[Sample, bytes]]:
    """Pair each sample with its bytes. Only a repeated member makes a sample lie before the one that it follows."""
    waiting, contents, wanted = samples[::-1], dict[int, bytes](), {sample.offset for sample in samples}
    for offset, content in archive.contents():
        if offset in wanted:
            contents[offset] = content
        while waiting and waiting[-1].offset in contents:
            sample = waiting.pop()
            shared = waiting and waiting[-1].offset == sample.offset
            yield sample, contents[sample.offset] if shared else contents.pop(sample.offset)
    if waiting:
        raise TaxoscopeError(f"{archive.location} changed while it was read. Run the same command again.")


class _Doubts:
    """What the user should hear of, over all files."""

    def __init__(self) -> None:
        self._fields, self._lost, self._companions = set[str](), list[str](), list[str]()
        self._further, self._losing = 0, list[str]()

    def add(self, location: str, remarks: Remarks) -> None:
        self._fields |= remarks.fields
        self._lost += remarks.lost
        self._losing += [location] * bool(remarks.lost)
        self._companions = self._companions or remarks.companions[:3]
        self._further += len(remarks.companions)
        if remarks.zeroed:
            warn(
                f"{location} ends in more zeros than a tar needs, as an unfinished download does. "
                "Check the number of images."
            )

    def report(self, label_key: str | None) -> None:
        if label_key is not None and label_key not in self._fields:
            remedy = f"Choose from {some(sorted(self._fields), 20)}" if self._fields else "They have none: leave it out"
            raise TaxoscopeError(f"--label-key is {label_key!r}, and no sample has such a field. {remedy}.")
        if self._further:
            warn(f"a sample gives one image, so {self._further:,} such as {some(self._companions)} are left out.")
        if self._lost:
            warn(
                f"{len(self._lost):,} labels in the tars match no image: {some(self._lost)}, in {some(self._losing)}. "
                "An image and its label must have one name and lie side by side, as `tar --sort=name` puts them."
            )
