"""A taxonomy as biologists keep it: a row for each leaf, and a column for each rank."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from ...console import say, warn
from ...errors import TaxoscopeError, some
from .tables import Header, find_header, read_rows

_ORDER = "domain kingdom phylum division class order family tribe genus section species specificepithet".split()  # noqa: SIM905
_ORDER += ["scientific", "variety", "form", "breed", "cultivar", "label"]
_SHIFTS = {"super": -0.4, None: 0, "sub": 0.2, "infra": 0.3, "parv": 0.4}
_RANK = re.compile(
    rf"(?:taxon)?\W?(sub|super|infra|parv)?[ _-]?({'|'.join(_ORDER)}|clade|group|category)(?:[ _]?name)?"
)
_BLANK = ("", "-", "na", "n/a", "nan", "null", "incertae sedis")
Node = tuple[int, str]  # its column and its name


def _ranks_in(cells: list[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if _RANK.fullmatch(cell)]


def names_ranks(path: Path) -> Header | None:
    """Return the first line that names two ranks."""
    return find_header(path, lambda cells: len(_ranks_in(cells)) > 1)


def _header(path: Path) -> Header | None:
    """The first line that names two ranks, or else the first that is as wide as any."""
    if named := names_ranks(path):
        return named
    widths = [2]
    find_header(path, lambda cells: widths.append(sum(map(bool, cells))))
    return find_header(path, lambda cells: sum(map(bool, cells)) == max(widths))


def groups(rows: list[list[str]], column: int, below: int) -> bool:
    """Whether a column that is not named as a rank sorts the names of another into fewer groups."""
    pairs = {(row[column], row[below]) for row in rows if row[below]}
    broad, members = ({pair[side] for pair in pairs} for side in (0, 1))
    return len(broad) < len(members) == len(pairs) and not all(name.isdecimal() or not name for name in broad)


def _columns(header: list[str], rows: list[list[str]]) -> list[int]:
    """Those that are ranks, broadest first. Ids, common names and notes are not."""
    if len(known := _ranks_in(header)) < 2:
        return [place for place, cell in enumerate(header) if cell and cell != "id"]
    depths, depth = {}, -1.0
    for column, found in enumerate(map(_RANK.fullmatch, header)):
        if header[column].replace("_", " ") == "taxon order" and all(row[column].isdecimal() for row in rows):
            continue  # In eBird's checklists, this numbers the rows.
        if found and (found[2] != "scientific" or "species" not in header):
            depths[column] = depth = _ORDER.index(found[2]) + _SHIFTS[found[1]] if found[2] in _ORDER else depth
    last, variety = max(depths), {column: len({row[column] for row in rows}) for column in depths}
    if header[last] == "class" and variety[last] == max(variety.values()) > 1:  # as in machine learning
        depths[last] = len(_ORDER)
    chosen = sorted(depths, key=depths.__getitem__)
    for column in reversed(range(known[0])):
        if groups(rows, column, chosen[0]):
            chosen.insert(0, column)
    return chosen


def _with_binomials(rows: list[list[str]], header: list[str]) -> None:
    """Several genera may each have an `alba`."""
    if "genus" in header and (column := next((n for n in ("species", "specificepithet") if n in header), None)):
        genus, species = header.index("genus"), header.index(column)
        pairs = {(row[genus], row[species]) for row in rows if row[genus] and row[species]}
        epithets = all(name.islower() and name.isalpha() for _, name in pairs) and len({n for _, n in pairs}) < len(
            pairs
        )
        for row in rows:
            if row[species] in ("sp.", "spp.") or (epithets and row[species]):
                row[species] = f"{row[genus]} {row[species]}".strip()


def _parents(path: Path, lineages: list[tuple[int, list[Node]]]) -> dict[Node, Node | None]:
    """A node hangs under the narrowest rank that any row gives it. Every other row must agree with that."""
    parents: dict[Node, Node | None] = {}
    lines: dict[Node, int] = {}
    for line, lineage in lineages:
        for parent, node in zip([None, *lineage], lineage, strict=False):
            if node not in parents or (parent or (-1,))[0] > (parents[node] or (-1,))[0]:
                parents[node], lines[node] = parent, line
    for line, lineage in lineages:
        for parent, node in pairwise(lineage):
            above = parents[node]
            while above and above[0] > parent[0]:
                above = parents[above]
            if above != parent:
                raise TaxoscopeError(
                    f"{path}: {node[1]!r} is under {(parents[node] or node)[1]!r} on line {lines[node]}, and under "
                    f"{parent[1]!r} on line {line}. Correct one, or put the broadest rank in the first column."
                )
    return parents


def read_ranks(path: Path) -> tuple[list[tuple[str, str]], list[str]]:
    """The edges, and the top nodes. A name that a narrower rank has too gets its rank, as in `Gorilla (genus)`."""
    header = _header(path)
    numbered = list(read_rows(path, header)) if header else []
    rows = [["" if cell.casefold() in _BLANK else cell for cell in row] for _, row in numbered]
    repeated = header and any(cell and cell.casefold() in header.cells for row in rows for cell in row)
    if not header or not rows or (repeated and len(_ranks_in(header.cells)) < 2):
        raise TaxoscopeError(
            f"{path} has no header row with the columns parent and child, or with a column for each rank. Add one."
        )
    columns = _columns(header.cells, rows)
    say(f"Reading {path} as the ranks {some([header.cells[column] for column in columns], 20)}.")
    _with_binomials(rows, header.cells)
    lineages = [
        (line, [(depth, row[column]) for depth, column in enumerate(columns) if row[column]])
        for (line, _), row in zip(numbered, rows, strict=True)
    ]
    parents, names, uses = _parents(path, lineages), dict[Node, str](), Counter[str]()
    for depth, name in sorted(parents, reverse=True):
        names[depth, name] = f"{name} ({header.cells[columns[depth]]})" if uses[name.casefold()] else name
        uses[name.casefold()] += 1
    if loose := [name for (depth, name), parent in parents.items() if depth and not parent]:
        warn(f"{path} gives no broader rank for {some(loose)}, so they hang under the root. Fill in any merged cells.")
    edges = [(names[parent], names[node]) for node, parent in parents.items() if parent]
    return edges, [names[node] for node, parent in parents.items() if not parent]
