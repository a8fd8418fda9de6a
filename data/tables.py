"""Tables and lists as people save them. Cells stay text: `NA`, `007` and `1.0` are names."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import TaxoscopeError
from ..storage import replacing

MAX_BYTES = 2**30
_SEPARATORS = ",;\t"
_HEADER_WITHIN = 20  # lines
_FORMULA, _GUARDED = re.compile("^(?='*[=+@-])"), re.compile("^'(?='*[=+@-])")


def tidy(name: str) -> str:
    """One spelling for a name, whether its accents were typed composed or not."""
    return unicodedata.normalize("NFC", name).strip()


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        if path.stat().st_size > limit:
            raise TaxoscopeError(f"{path} is larger than the limit of {limit:,} bytes. Is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise TaxoscopeError(
            f"{path} is not UTF-8 text. Save it again as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
        ) from None
    except OSError as error:
        raise TaxoscopeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return text


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [tidy(cell) for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TaxoscopeError(f"{path}, line {reader.line_num}: {error}. Check the quotation marks.") from None


def _find_header(text: str, columns: tuple[str, ...]) -> tuple[int, str, list[str]] | None:
    """The header's line number, its separator and its cells."""
    for number, line in enumerate(text[:100_000].split("\n")[:_HEADER_WITHIN], 1):
        for separator in _SEPARATORS:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            cells = [cell.strip().casefold() for cell in row]
            if set(columns) <= set(cells):
                return number, separator, cells
    return None


def read_table(path: Path, columns: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells under `columns`."""
    text = read_text(path)
    if not (found := _find_header(text, columns)):
        raise TaxoscopeError(f"{path} has no header row with the columns {' and '.join(columns)}. Add one.")
    start, separator, header = found
    for column in columns:
        if header.count(column) > 1:
            raise TaxoscopeError(f"{path}, line {start}: the column {column!r} stands twice. Keep one.")
    places = [header.index(column) for column in columns]
    for line, cells in _rows(path, "\n" * start + "".join(text.split("\n", start)[start:]), separator):
        if any(cells[len(header) :]):
            raise TaxoscopeError(
                f"{path}, line {line} has more cells than the header. "
                f"Put quotation marks around a name that contains {separator!r}."
            )
        row = [_GUARDED.sub("", cells[place]) if place < len(cells) else "" for place in places]
        if tuple(cell.casefold() for cell in row) != columns:  # the header again, in joined files
            yield line, row


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A cell that a spreadsheet would run as a formula gets an apostrophe, which `read_table` takes off."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *([_FORMULA.sub("'", cell) for cell in row] for row in rows)])


def read_classes(path: Path) -> list[str]:
    """Class names in order: one a line, or a table with a `class` column."""
    text = read_text(path)
    if _find_header(text, ("class",)):
        names = [name for _, (name,) in read_table(path, ("class",)) if name]
    else:
        names = [name for line in text.split("\n") if (name := tidy(line.rstrip(_SEPARATORS)).strip('"'))]
    if not names:
        raise TaxoscopeError(f"{path} names no class. Write one name a line.")
    return list(dict.fromkeys(names))
