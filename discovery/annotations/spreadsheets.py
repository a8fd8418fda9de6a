"""Telling what a spreadsheet did to a name from what a person did. It changes every row of a category alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ...console import warn
from ...errors import TaxoscopeError, some

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMBER_OR_DATE = re.compile(rf"(?=.*\d)([-+\d\s.,:/%$]|(?<=\d)[et](?=[-+\d])|{_MONTH}|[ap]m)+", re.IGNORECASE)


def _letters(name: str) -> str:
    return re.sub(r"[^ -~]|[?\s]", "", name)


def _may_become(name: str, saved: str) -> bool:
    """A spreadsheet formats numbers and dates in its own way, and may read or save accents in another encoding."""
    if _NUMBER_OR_DATE.fullmatch(name):
        return re.search(r"\d", saved) is not None and len(re.sub(r"[\W\d]|[AP]M", "", saved)) <= 4
    garbled = len(saved) > len(name) or "?" in saved or "\N{REPLACEMENT CHARACTER}" in saved
    return not name.isascii() and garbled and _letters(name) == _letters(saved)


class Repair:
    """Undoes that damage in one table. `cells` are each row's category as it was issued and as it was saved."""

    def __init__(self, table: Path, cells: Iterable[tuple[str, str]], names: Collection[str], retyped: bool) -> None:
        """If the table was not `retyped`, its numbers are still written as they were, so only accents can be harmed."""
        saved, self._table, self._names = defaultdict[str, Counter[str]](Counter), table, names
        for issued, cell in cells:
            saved[issued][cell] += 1
        self._turned: dict[str, str] = {}
        for name, counts in saved.items():
            if name not in counts and (retyped or not name.isascii()):
                forms = (cell for cell, _ in counts.most_common() if _may_become(name, cell))
                self._turned |= {name: form} if (form := next(forms, None)) else {}
        if self._turned:
            changed = some([f"{name} into {cell}" for name, cell in self._turned.items()])
            warn(f"a spreadsheet seems to have turned {changed} all through {table}. That is not taken as an edit.")

    def __call__(self, cell: str, issued: str | None, line: int) -> str:
        """Return the name that was in a cell before the spreadsheet saved it."""
        if issued is not None and cell in (issued, self._turned.get(issued)):
            return issued
        meant = [name for name, form in self._turned.items() if form == cell]
        if len(meant := sorted({*meant, *[cell] * (cell in self._names and cell not in self._turned)})) > 1:
            raise TaxoscopeError(
                f"{self._table}, line {line}: {cell!r} could be any of {some(meant)}, which a spreadsheet has made "
                "alike. Import the column as text, and edit it again."
            )
        return meant[0] if meant else cell
