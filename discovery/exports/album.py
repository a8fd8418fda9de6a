"""A round's answers, each with the user's own file, where that is still the photo that was answered."""

import hashlib
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...console import progress, warn
from ...data.sources.content import content_hash, content_key
from ...data.sources.labels import plain_path
from ...data.sources.tables import tidy
from ...errors import TaxoscopeError, some
from ...processes import cores
from ...records.run import Run
from ..contents import stored_contents
from ..originals import find_originals, round_shards
from .answers import Answer, read_answers, read_tree, with_corrections
from .placing import LISTED, stays_inside


class Photo(NamedTuple):
    answer: Answer
    lineage: list[str]  # from the top of the tree down to its category
    path: str  # within the photos' folder, as the file system spells it
    file: Path  # with links resolved
    sha256: str
    content: str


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


def _as_in_a_table(path: str) -> str:
    return tidy(re.sub(r"\r\n?", "\n", path))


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


def open_album(run: Run, given: str | Path | None) -> Album:
    shards = round_shards(run)
    root, contents = find_originals(run, shards, given), noted.photos if (noted := stored_contents(run)) else {}
    answers, tree = read_answers(run), read_tree(run)
    if run.history.exists():
        answers, tree = with_corrections(run, shards, answers)
    spellings, twins = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    for path in sorted(shards.paths(), reverse=True):
        spellings[_as_in_a_table(path)].append(path)
        twins[plain_path(path)] += 1  # these share one entry of `contents`
    paths = [(spellings[answer.path] or [answer.path]).pop() for answer in answers]

    photos, missing, changed = [], [], []
    with ThreadPoolExecutor(cores()) as threads, progress("checking the photos", len(paths)) as show:
        found = threads.map(lambda path: _hashes(root, _on_disk(path)), paths)
        for done, (answer, path, hashes) in enumerate(zip(answers, paths, found, strict=True), 1):
            key, name = plain_path(path), _on_disk(path)
            if not hashes:
                missing.append(path)
            elif key in contents and twins[key] == 1 and contents[key].content != hashes[1]:
                changed.append(path)
            else:
                photos.append(Photo(answer, tree.lineage(answer), name, (root / name).resolve(), *hashes))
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
    return Album(root, run.round, photos)
