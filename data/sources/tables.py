"""Tables and lists as people save them. Cells stay text: `NA`, `007` and `1.10` are names."""

import csv
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from ...errors import TaxoscopeError
from ...storage import replacing

MAX_BYTES = 2**30
MAX_LINE = 100_000  # characters
SEPARATORS = ",;\t"
HEADER_WITHIN = 100  # lines
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode
_DANGER = r"(?='*(\s*[=+@-]|[\t\r]))"  # what a spreadsheet would run
_FORMULA, _GUARDED = re.compile(f"^{_DANGER}"), re.compile(f"^'{_DANGER}")


def tidy(name: str) -> str:
    """One spelling for a name, whether its accents were typed composed or not, and its spaces pasted or typed."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip()


def respell(typed: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """For each typed name that is one of `names` in another letter case, and can be no other, that name."""
    typed, names = set(typed), set(names)
    spellings: dict[str, tuple[list[str], list[str]]] = {}
    for side, group in enumerate((typed - names, names - typed)):
        for name in group:
            spellings.setdefault(name.casefold(), ([], []))[side].append(name)
    return {name: right[0] for wrong, right in spellings.values() if len(right) == 1 for name in wrong}


def require_small(path: Path, limit: int = MAX_BYTES) -> None:
    if path.stat().st_size > limit:
        raise TaxoscopeError(f"{path} is larger than the limit of {limit:,} bytes. Is it the right file?")


def read_lines(path: Path, limit: int = MAX_BYTES) -> Iterator[str]:
    try:
        require_small(path, limit)
        if path.is_fifo():
            raise TaxoscopeError(f"{path} is a pipe, which cannot be read twice. Save it as a file.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if _NOT_TEXT.search(line):
                    raise TaxoscopeError(
                        f"{path}, line {number} is not UTF-8 text. "
                        "Save it again as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."
                    )
                if len(line) > MAX_LINE:
                    raise TaxoscopeError(
                        f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters. "
                        "Is it the right file?"
                    )
                yield line
    except OSError as error:
        raise TaxoscopeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]  # in lower case
    quoted: bool  # every one of them
    names: list[str]  # the cells as they are written


def find_header(path: Path, fits: Callable[[list[str]], object], separators: str = SEPARATORS) -> Header | None:
    for number, line in enumerate(islice(read_lines(path), HEADER_WITHIN), 1):
        for separator in separators:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if fits(cells := [cell.strip().casefold() for cell in row]):
                return Header(number, separator, cells, line.count('"') == 2 * len(cells), list(map(tidy, row)))
    return None


def has_columns(path: Path, *columns: str) -> bool:
    return find_header(path, set(columns).issubset) is not None


def _quotes_are_text(path: Path, header: Header) -> bool:
    """Many programs write a tab-separated row on each line, and never quote. Read as CSV, such a file breaks."""
    if header.separator != "\t" or header.quoted:
        return False
    try:
        rows = csv.reader(
            islice(read_lines(path), header.line, None), delimiter="\t", skipinitialspace=True, strict=True
        )
        if not any("\n" in cell for row in rows for cell in row):
            return False
    except csv.Error:
        return True
    lines = islice(read_lines(path), header.line, None)
    return all(line.count("\t") == len(header.cells) - 1 for line in lines if line.strip())


def read_rows(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number, and a cell for each of the header's. Empty rows are left out."""
    (start, separator, columns, quoted, _), line = header, header.line
    lines: Iterable[str] = islice(read_lines(path), start, None)
    if quoted:  # R quotes all text, and writes a missing value as a bare NA
        missing = re.compile(rf'("[^"]*")|(?<![^{separator}])NA(?![^{separator}\n])')
        lines = (missing.sub(r"\1", text) for text in lines)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if _quotes_are_text(path, header) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = start + reader.line_num
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise TaxoscopeError(
                    f"{path}, line {line} has more cells than the header. "
                    f"Put quotation marks around a name that contains {separator!r}."
                )
            row = [tidy(_GUARDED.sub("", cell)) for cell in cells[: len(columns)]] + [""] * (len(columns) - len(cells))
            if any(row) and [cell.lstrip("\ufeff").casefold() for cell in row] != columns:  # as joined files repeat it
                yield line, row
    except csv.Error as error:
        raise TaxoscopeError(f"{path}, line {line + 1}: {error}. Check the quotation marks.") from None


def read_records(
    path: Path, required: tuple[str, ...], columns: tuple[str, ...]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and its cells under `columns`, which are empty for one that the table lacks."""
    if not (header := find_header(path, set(required).issubset)):
        raise TaxoscopeError(f"{path} has no header row with the columns {' and '.join(required)}. Add one.")
    for column in columns:
        if header.cells.count(column) > 1:
            raise TaxoscopeError(f"{path}, line {header.line}: the column {column!r} stands twice. Keep one.")
    places = {column: header.cells.index(column) for column in columns if column in header.cells}
    for line, cells in read_rows(path, header):
        row = {column: cells[places[column]] if column in places else "" for column in columns}
        if any(row.values()) and any(row[column].casefold() != column for column in required):
            yield line, row


def read_table(path: Path, columns: tuple[str, ...]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells under `columns`."""
    return ((line, list(row.values())) for line, row in read_records(path, columns, columns))


def guarded(cell: str) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe, which `read_table` takes off."""
    return _FORMULA.sub("'", cell)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table that is not all ASCII begins with a byte order mark, without which Excel would garble it."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as text, replacing(path) as scratch:
        csv.writer(text).writerows(chain([columns], (map(guarded, row) for row in rows)))
        text.seek(0)
        with scratch.open("w", encoding="utf-8" if all(map(str.isascii, text)) else "utf-8-sig", newline="") as file:
            text.seek(0)
            shutil.copyfileobj(text, file)
