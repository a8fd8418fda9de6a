"""Writing a table of predictions, without replacing one that someone has edited."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..console import warn
from ..data.sources.tables import read_lines, write_table
from ..errors import TaxoscopeError
from ..storage import cache_folder, checksum, keep_aside, replacing, require_replaceable
from .rows import Assignment, write_assignments

COLUMNS = ("path", "category", "novel", "confidence", "parent", "node")  # that every release writes first
SKIPPED = ("path", "reason")
_OF_A_RUN = {f"{name}.csv" for name in ("assignments", "doubtful_labels", "edits", "moves", ".labels", "skipped")}


def is_stream(out: Path) -> bool:
    return re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(out)) is not None


def skipped_file(out: Path) -> Path:
    return out.with_name(f"{out.stem}.skipped.csv")


def _starting_with(columns: tuple[str, ...]) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        with suppress(TaxoscopeError):
            return re.findall(r"\w+", next(read_lines(path, 2**62)))[: len(columns)] == list(columns)
        return False

    return check


def require_free(out: Path, skip_bad: bool) -> None:
    if is_stream(out):
        return
    if out.is_dir():
        raise TaxoscopeError(f"{out} is a folder. Give --out a file, such as {out / 'predictions.csv'}.")
    if out.with_name("run.json").exists() and out.name in _OF_A_RUN:
        raise TaxoscopeError(f"{out} belongs to a run. Give --out another name.")
    require_replaceable(out, _starting_with(COLUMNS), "an earlier table of predictions")
    if skip_bad:
        require_replaceable(skipped_file(out), _starting_with(SKIPPED), "an earlier list of skipped images")


def _mark(table: Path) -> Path:
    """Return the file in the cache which shows that a table is as it was written. Without it, the table is kept."""
    return cache_folder(lasting=True) / "predictions" / checksum(table)


def _put(fresh: Path, out: Path) -> None:
    with replacing(out) as scratch:
        shutil.copyfile(fresh, scratch)
        if out.exists() and out.stat().st_size and checksum(out) != checksum(fresh) and not os.path.exists(_mark(out)):
            warn(f"{out} may have been edited since it was written, so it is kept as {keep_aside(out)}.")
    with suppress(OSError):
        _mark(fresh).parent.mkdir(exist_ok=True)
        _mark(fresh).touch()


def write_predictions(out: Path, rows: Iterable[Assignment], skipped: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_assignments(table := Path(scratch) / "table", rows)
        if is_stream(out):
            with (
                table.open(encoding="utf-8-sig", newline="") as source,
                out.open("a", encoding="utf-8", newline="") as stream,
            ):
                shutil.copyfileobj(source, stream)
            return
        _put(table, out)
        if skipped:
            write_table(table, SKIPPED, sorted(skipped.items()))
            _put(table, skipped_file(out))
