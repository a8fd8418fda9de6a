"""The file of `--names`: a list of names, or a tree whose leaves they are."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ...console import say
from ...data.sources.classes import read_list
from ...data.sources.ranks import groups, names_ranks
from ...data.sources.tables import Header, find_header, has_columns, read_lines, read_rows, read_table, require_small
from ...data.sources.vocabulary import means_unlabelled
from ...data.taxonomy import Taxonomy, loosely
from ...errors import TaxoscopeError, some
from ..annotations.names import checked

MOST_NAMES, MOST_BYTES = 20_000, 2**24
_HEADINGS = (  # of the column of names, the best first
    *("name", "names", "common name", "english name", "vernacular name"),
    *("species", "scientific name", "class", "label", "category"),
)


class Candidates(NamedTuple):
    parents: dict[str, str]  # of each name, or ""
    tree: Taxonomy | None = None


def _is_nested(path: Path, header: Header) -> bool:
    """Return whether each column of a table sorts the next one's names into fewer groups."""
    rows, columns = [row for _, row in read_rows(path, header)], [n for n, cell in enumerate(header.cells) if cell]
    return len(columns) > 1 and all(groups(rows, *pair) for pair in pairwise(columns))


def _listed(path: Path) -> list[str] | None:
    """Return None if the file is a tree. Only a table has columns: in any other file, a comma is part of a name."""
    if has_columns(path, "parent", "child") or names_ranks(path):
        return None
    if header := find_header(path, lambda cells: {cell.replace("_", " ") for cell in cells} & set(_HEADINGS)):
        column = next(cell for heading in _HEADINGS for cell in header.cells if cell.replace("_", " ") == heading)
        if column == [*filter(None, header.cells)][-1] and _is_nested(path, header):
            return None
        return [name for _, (name,) in read_table(path, (column,)) if name]
    if path.suffix.lower() in (".csv", ".tsv") and (
        header := find_header(path, lambda cells: sum(map(bool, cells)) > 1)
    ):
        if not _is_nested(path, header):
            raise TaxoscopeError(f"{path} has several columns, which are no tree. Head the one to use with `name`.")
        return None
    return [name for _, name in read_list(path)] if any(map(str.strip, read_lines(path))) else []


def read_candidates(path: Path) -> Candidates:
    require_small(path, MOST_BYTES)
    tree, parents = None, {}
    if (names := _listed(path)) is None:
        names = (tree := Taxonomy.read(path)).leaves
        parents = {child: parent for parent, child in tree.edges}
    names = list({loosely(name): name for name in reversed(names) if not means_unlabelled(name)}.values())[::-1]
    if not names:
        raise TaxoscopeError(f"{path} has no names. Write one on each line.")
    if len(names) > MOST_NAMES:
        raise TaxoscopeError(f"{path} has {len(names):,} names, and the limit is {MOST_NAMES:,}. Give a shorter list.")
    say(f"Read {len(names):,} names from {path}: {some(names)}.")
    try:
        return Candidates({checked(name): parents.get(name, "") for name in names}, tree)
    except TaxoscopeError as error:
        raise TaxoscopeError(f"{path}: {error}") from None
