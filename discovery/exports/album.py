"""A round's answers, each with the user's own file, where that is still the photo that was answered."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...console import progress, say, warn
from ...data.sources.content import content_hash, content_key
from ...data.taxonomy import Taxonomy
from ...errors import TaxoscopeError, some
from ...inference.rows import Assignment
from ...processes import cores
from ...records.rounds import DiscoveryRun
from ..annotations.corrections import current_answers
from ..originals import find_originals
from .placing import LISTED, stays_inside


class Photo(NamedTuple):
    answer: Assignment
    lineage: list[str]  # from the top of the tree down to its category
    path: str  # within the photos' folder, as the file system spells it
    file: Path  # with links resolved
    sha256: str
    content: str

    @property
    def flags(self) -> list[str]:
        answer = self.answer
        named = {"novel": answer["novel"], "unfamiliar": answer["unfamiliar"], "duplicate": answer["duplicate_of"]}
        return [name for name, value in (named | {answer["quality"]: answer["quality"]}).items() if value]


class Album(NamedTuple):
    root: Path
    round: int
    photos: list[Photo]

    def require_apart(self, out: Path) -> None:
        """For a folder that gets links or copies."""
        place = out.resolve()
        if place.is_relative_to(self.root):
            raise TaxoscopeError(
                f"{out} is in the photos' folder, where `discover` would read it as more photos. Choose a folder "
                f"outside {self.root}."
            )
        if self.root.is_relative_to(place) or any(photo.file.is_relative_to(place) for photo in self.photos):
            raise TaxoscopeError(f"{out} holds the run's photos. Choose a new folder.")


def _lineage(tree: Taxonomy, category: str) -> list[str]:
    """Return the names from the top of the tree down to a category. A root that nobody named is left out."""
    root, *names = (tree.names[node] for node in dict.fromkeys(tree.paths[tree.index[category]].tolist()))
    return names if root.rstrip("_") == "root" else [root, *names]


def _on_disk(path: str) -> str:
    """A run spells out the bytes of a name that are not UTF-8."""
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), path)


def _hashes(root: Path, path: str) -> tuple[str, str] | None:
    """Of the whole file, and of its content."""
    try:
        raw = (root / path).read_bytes() if stays_inside(path) and (root / path).is_file() else None
    except OSError:
        return None
    return None if raw is None else (hashlib.sha256(raw).hexdigest(), content_key(content_hash(raw)))


def open_album(run: DiscoveryRun, given: str | Path | None) -> Album:
    current = current_answers(run, given)
    root, order = find_originals(run, current, given), current.by_path()
    if current.pending:
        say(f"Including {current.pending:,} corrections that no round has used yet.")
    photos, missing, changed = [], [], []
    with ThreadPoolExecutor(cores()) as threads, progress("checking the photos", len(order)) as show:
        found = threads.map(lambda image: _hashes(root, _on_disk(current.paths[image])), order)
        for done, (image, answer, hashes) in enumerate(zip(order, current.rows(order), found, strict=True), 1):
            key, name = current.round.inputs.contents[image], _on_disk(answer["path"])
            if not hashes:
                missing.append(answer["path"])
            elif key.startswith("c") and key != hashes[1]:
                changed.append(answer["path"])
            else:
                lineage = _lineage(current.tree, answer["category"])
                photos.append(Photo(answer, lineage, name, (root / name).resolve(), *hashes))
            show(done, "")
    if not photos:
        raise TaxoscopeError(
            f"None of the photos in {root} is as {run.folder} saw it. Name the right folder with --photos, or run "
            "`discover` again."
        )
    for problem, lost in (("are missing or unreadable", missing), ("have changed since the run", changed)):
        if lost:
            warn(
                f"{len(lost):,} photos in {root} {problem}, and are left out: {some(lost, LISTED)}. "
                "Run `discover` again to bring the run up to date."
            )
    return Album(root, current.round.number, photos)
