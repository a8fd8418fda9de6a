"""Telling what a spreadsheet did to a name from what a person did. It changes every row of a category alike."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ...console import warn
from ...errors import TaxoscopeError, some

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMBER_OR_DATE = re.compile(rf"(?=.*\d)([-+\d\s.,:/%$]|(?<=\d)[et](?=[-+\d])|{_MONTH}|[ap]m)+", re.IGNORECASE)


# Alphabets in which text that is misread still looks like words.
_CODE_PAGES = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gbk", "big5")


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return None


def _reformatted(name: str, saved: str, existing: bool, retyped: bool) -> bool:
    """A number keeps its value. A date keeps its parts, with the month perhaps as a word, or becomes a serial."""
    if (before := _number(name)) is not None and (after := _number(saved)) is not None:
        same = math.isclose(before, after, rel_tol=5e-3 if "e" in saved.casefold() else 1e-14)
        return same and (retyped or not existing)
    parts, kept = ({int(digits[-2:]) for digits in re.findall(r"\d+", text)} for text in (name, saved))
    letters = re.sub(r"[\W\d]|[AP]M", "", saved)
    as_date = bool(kept) and len(letters) <= 4 and len(parts - kept) <= bool(letters)
    return not existing and not name.isdecimal() and (as_date or re.fullmatch(r"\d{5}|0[.,]\d+", saved) is not None)


def _alphabets(text: str) -> set[str]:
    return {unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha()}


def _garbled(name: str, saved: str) -> bool:
    """Another encoding changes only what is not ASCII. A word in the name's own alphabet is a person's."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    if saved == plain or saved in (name.encode().decode(page, "replace") for page in _CODE_PAGES):
        return True
    frame, kept = (re.sub(r"[^ -~]|[?_\s]", "", text) for text in (name, saved))
    return frame == kept and _alphabets(name).isdisjoint(_alphabets(saved) - {"LATIN"})


def _may_become(name: str, saved: str, existing: bool, retyped: bool) -> bool:
    """Return whether a spreadsheet may save `name` so. `existing` says that `saved` is another category's name."""
    if _NUMBER_OR_DATE.fullmatch(name):
        return _reformatted(name, saved, existing, retyped)
    return bool(saved) and not name.isascii() and not existing and _garbled(name, saved)


class Repair:
    """Undoes that damage in one table. `cells` are each row's category as it was issued and as it was saved."""

    def __init__(
        self, table: Path, cells: Iterable[tuple[str, str]], names: Collection[str], retyped: bool = True
    ) -> None:
        """In a table whose numbers were not `retyped`, a change from `1.10` to the category `1.1` is an edit."""
        saved, self._table, self._names = defaultdict[str, Counter[str]](Counter), table, names
        for issued, cell in cells:
            saved[issued][cell] += 1
        self._turned: dict[str, str] = {}
        for name, counts in saved.items():
            if name not in counts:
                forms = (cell for cell, _ in counts.most_common() if _may_become(name, cell, cell in names, retyped))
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
