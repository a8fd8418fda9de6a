"""A table of labels as rows of text, whether it is CSV, JSON lines or a JSON list of objects."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TaxoscopeError
from .images import is_image_name
from .label_names import SEVERAL
from .tables import HEADER_WITHIN, SEPARATORS, Header, find_header, read_lines, read_rows, require_small, tidy

_LABEL_KEY = re.compile(r"\w*labels?|choices|categor(y|ies)|class([_-]?name)?|species", re.IGNORECASE)
Rows = Iterator[tuple[str, list[str]]]  # each row's place in the file, and its cells


class Table(NamedTuple):
    path: Path
    columns: list[str]
    rows: Callable[[], Rows]


def _text(value: object) -> str:
    """A list is several labels. Of an object, such as a box or Label Studio's annotation, only its labels count."""
    if isinstance(value, dict):
        if isinstance(paths := value.get("taxonomy"), list):
            return _text([path[-1:] if isinstance(path, list) else path for path in paths])
        parts = [part for key, part in value.items() if _LABEL_KEY.fullmatch(key) or len(value) == 1]
        value = parts or [part for key, part in value.items() if key in ("result", "value")]
    if isinstance(value, list):
        return SEVERAL.join(dict.fromkeys(filter(None, map(_text, value))))
    return "" if value is None or value != value else tidy(str(value))


def label_cell(cell: str) -> str:
    """Return a cell of a CSV file as its JSON would be read, if it holds a list."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _text(json.loads(cell if '"' in cell else cell.replace("'", '"')))
    return cell


def _of_objects(path: Path, objects: Callable[[], Iterator[tuple[str, Any]]]) -> Table:
    def checked() -> Iterator[tuple[str, dict[str, Any]]]:
        for place, row in objects():
            if not isinstance(row, dict):
                raise TaxoscopeError(f"{path}, {place} is not a JSON object. Correct it.")
            yield place, row

    columns = list({key: None for _, row in checked() for key in row})
    return Table(path, columns, lambda: ((place, [_text(row.get(key)) for key in columns]) for place, row in checked()))


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for line, text in enumerate(read_lines(path), 1):
        if text.strip():
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(text)
            yield f"line {line}", row


def _header(path: Path, names_both: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line that names a path and a label, or else the first that is as wide as most."""
    if named := find_header(path, names_both):
        return named
    lines = list(islice(read_lines(path), HEADER_WITHIN))
    widths = Counter(
        (separator, width)
        for line in lines
        for separator in SEPARATORS
        if (width := len(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))) > 1
    )
    separator, usual = max(widths, key=lambda kind: (widths[kind], kind[1]), default=("", 0))
    return find_header(path, lambda cells: len(cells) >= usual and sum(map(bool, cells)) > 1, separator)


def open_table(path: Path, names_both: Callable[[list[str]], bool]) -> Table | None:
    """Return None for a folder, and for JSON that can only be of a standard."""
    if path.is_dir():
        return None
    if path.suffix.casefold() == ".jsonl":
        return _of_objects(path, lambda: _json_lines(path))
    if path.suffix.casefold() == ".json":
        require_small(path)
        with suppress(ValueError, RecursionError):
            if isinstance(items := json.loads(path.read_bytes()), dict) and all(map(is_image_name, items)):
                items = [{"path": name, "label": label} for name, label in items.items()]
            if isinstance(items, list):
                return _of_objects(path, lambda: ((f"item {number}", row) for number, row in enumerate(items, 1)))
        return None
    if not (header := _header(path, names_both)):
        raise TaxoscopeError(f"{path} has no header row with the columns path and label. Add one.")
    return Table(path, header.names, lambda: ((f"line {line}", row) for line, row in read_rows(path, header)))
