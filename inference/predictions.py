"""Writing a table of predictions, and remembering it.

A copy stays in the user's cache, with each photo's content. It proves that a table is ours and unedited before it is
replaced, and shows `discover` which rows of it a user has corrected.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..console import warn
from ..data.sources.tables import read_lines, read_table, write_table
from ..errors import TaxoscopeError
from ..storage import cache_folder, checksum, keep_aside, replacing, require_replaceable

COLUMNS = ("path", "category", "novel", "confidence", "parent", "node")  # that every release writes first
SKIPPED = ("path", "reason")
_OF_A_RUN = {f"{name}.csv" for name in ("assignments", ".issued", "doubtful_labels", "edits", ".labels", "skipped")}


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


def model_identity(model_file: Path) -> str:
    """A hash of the file's start. One that has since lost its backbone carries the hash that it had."""
    with suppress(SafetensorError), safe_open(model_file, "np") as model:
        if re.fullmatch("[0-9a-f]{16}", kept := str((model.metadata() or {}).get("identity"))):
            return kept
    with model_file.open("rb") as file:
        return hashlib.sha256(file.read(2**20)).hexdigest()[:16]


def _memory(model_file: Path) -> Path:
    return cache_folder(lasting=True) / "predictions" / model_identity(model_file)


def remembered(model_file: Path) -> list[Path]:
    """The tables that this model has written, newest first, each with a column `content`."""
    with suppress(OSError):
        return sorted(_memory(model_file).glob("*.csv"), key=lambda path: -path.stat().st_mtime)
    return []


def is_unedited(table: Path) -> bool:
    with suppress(OSError):
        return any(cache_folder(lasting=True).glob(f"predictions/*/{checksum(table)}.*"))
    return False


def _put(fresh: Path, out: Path) -> None:
    with replacing(out) as scratch:
        shutil.copyfile(fresh, scratch)
        if out.exists() and out.stat().st_size and not is_unedited(out) and checksum(out) != checksum(fresh):
            warn(f"{out} may have been edited since it was written, so it is kept as {keep_aside(out)}.")


def write_predictions(
    out: Path, model_file: Path, write: Callable[[Path], None], contents: Iterable[str], skipped: dict[str, str]
) -> None:
    """`write` makes the table at a path that it is given. `contents` follow its rows."""
    with tempfile.TemporaryDirectory() as scratch:
        table, bad = Path(scratch) / "table", Path(scratch) / "skipped"
        write(table)
        write_table(bad, SKIPPED, sorted(skipped.items()))
        if is_stream(out):
            with table.open("rb") as source, out.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        else:
            _put(table, out)
            if skipped:
                _put(bad, skipped_file(out))
        with suppress(OSError, TaxoscopeError):  # the predictions stand without it
            (memory := _memory(model_file)).mkdir(parents=True, exist_ok=True)
            (memory / f"{checksum(bad)}.skipped").touch()
            rows = ([*row, content] for (_, row), content in zip(read_table(table, COLUMNS), contents, strict=True))
            write_table(memory / f"{checksum(table)}.csv", (*COLUMNS, "content"), rows)
