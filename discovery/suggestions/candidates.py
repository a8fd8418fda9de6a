"""The file of `--names`: a list of names, or a tree whose leaves they are."""

from pathlib import Path
from typing import NamedTuple

from ...data.sources.classes import read_list
from ...data.sources.ranks import names_ranks
from ...data.sources.tables import find_header, has_columns, read_table, require_small
from ...data.sources.vocabulary import means_unlabelled
from ...data.taxonomy import Taxonomy, loosely
from ...errors import TaxoscopeError
from ..annotations.names import checked

MOST_NAMES, MOST_BYTES = 20_000, 2**24
_HEADINGS = ("name", "names", "species", "class", "label", "category")


class Candidates(NamedTuple):
    parents: dict[str, str]  # of each name, or ""
    tree: Taxonomy | None = None


def _listed(path: Path) -> list[str] | None:
    """Return None if the file is a tree. Only a table has columns: in any other file, a comma is part of a name."""
    if has_columns(path, "parent", "child") or names_ranks(path):
        return None
    header = find_header(path, lambda cells: set(cells) & set(_HEADINGS))
    if header and (filled := [cell for cell in header.cells if cell]) and (len(filled) == 1 or "name" in filled):
        return [name for _, (name,) in read_table(path, ("name" if "name" in filled else filled[0],)) if name]
    if path.suffix.lower() in (".csv", ".tsv") and find_header(path, lambda cells: sum(map(bool, cells)) > 1):
        return None
    return [name for _, name in read_list(path)]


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
    try:
        return Candidates({checked(name): parents.get(name, "") for name in names}, tree)
    except TaxoscopeError as error:
        raise TaxoscopeError(f"{path}: {error}") from None
