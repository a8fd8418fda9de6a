"""A tree of named categories."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..console import say
from ..errors import TaxoscopeError, some
from .lists import packaged
from .sources.ranks import read_ranks
from .sources.tables import has_columns, read_table, respell

MAX_DEPTH = 100


def loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).casefold()


class Taxonomy:
    """Nodes in breadth-first order, siblings by name: the root is node 0, and parents precede children."""

    def __init__(
        self, edges: Iterable[tuple[str, str]], source: object = "The taxonomy", declared: Iterable[str] = ()
    ) -> None:
        self.source = source
        parent_of = {child: parent for parent, child in edges}
        if not parent_of:
            raise TaxoscopeError(f"{source} has no rows. Give a parent and a child on each.")
        tops = {*parent_of.values(), *declared} - set(parent_of)
        if len(tops) == 1:
            (root,) = tops
        else:
            root = "root"
            while root in parent_of or root in tops:
                root += "_"
            parent_of |= dict.fromkeys(tops, root)

        children: dict[str, list[str]] = {}
        for child in sorted(parent_of):
            children.setdefault(parent_of[child], []).append(child)
        self.names, self.parents, self.depths = [root], [0], [0]
        for node, name in enumerate(self.names):  # the list grows as it is walked
            for child in children.get(name, ()):
                self.names.append(child)
                self.parents.append(node)
                self.depths.append(self.depths[node] + 1)
        self.index = {name: node for node, name in enumerate(self.names)}
        self.leaves = [name for name in self.names if name not in children]

        if unreached := parent_of.keys() - self.index.keys():
            trail: dict[str, int] = {}
            name = min(unreached)
            while name not in trail:
                trail[name], name = len(trail), parent_of[name]
            cycle = list(trail)[trail[name] :]
            raise TaxoscopeError(f"{source} has a cycle through {some(cycle, 20)}. Remove one of its rows.")
        if self.depths[-1] > MAX_DEPTH:
            raise TaxoscopeError(f"{source} is deeper than {MAX_DEPTH} levels, at {self.names[-1]!r}. Flatten it.")

    @classmethod
    def read(cls, path: Path) -> "Taxonomy":
        """A table of parents and children, or one with a column for each rank."""
        if not has_columns(path, "parent", "child"):
            edges, declared = read_ranks(path)
            return cls(edges, path, declared)
        edges, declared, first = [], [], dict[str, tuple[int, str]]()
        for line, (parent, child) in read_table(path, ("parent", "child")):
            if parent and not child:
                raise TaxoscopeError(f"{path}, line {line}: {parent!r} has no child. Fill it in or remove the row.")
            if parent:
                earlier, other = first.setdefault(child, (line, parent))
                if other != parent:
                    raise TaxoscopeError(
                        f"{path}: {child!r} has two parents, {other!r} and {parent!r}, "
                        f"on lines {earlier} and {line}. Keep one."
                    )
                edges.append((parent, child))
            elif child:  # a top-level node
                declared.append(child)
        spellings = {child.casefold(): child for child in first}
        for line, parent in first.values():
            twin = spellings.setdefault(parent.casefold(), parent)
            if twin != parent and parent not in first and first.get(twin, (0, ""))[1] != parent:
                raise TaxoscopeError(
                    f"{path}, line {line}: {parent!r} and {twin!r} differ only in letter case. Spell them alike."
                )
        if len(tops := sorted({parent for parent, _ in edges} - first.keys() - {*declared})) > 1:
            say(f"{path} has several top-level nodes, which get a common root: {some(tops, 10)}.")  # or a misspelling
        return cls(edges, path, declared)

    @classmethod
    def named(cls, name: str) -> "Taxonomy":
        """A file, or else a packaged tree."""
        return cls.read(packaged(name, "tree_{}.csv"))

    def keeping(self, leaves: Iterable[str]) -> "Taxonomy":
        """Every internal node, and these leaves alone. It does not tell where the other leaves were."""
        dropped = set(self.leaves) - set(leaves)
        return Taxonomy([edge for edge in self.edges if edge[1] not in dropped], self.source)

    @cached_property
    def paths(self) -> NDArray[np.int64]:
        """(nodes, depth + 1): from the root down to each node, which then repeats to the end."""
        parents, depths = np.array(self.parents), np.array(self.depths)
        columns = [np.arange(len(parents))]
        for depth in reversed(range(self.depths[-1])):
            columns.append(np.where(depths[columns[-1]] > depth, parents[columns[-1]], columns[-1]))
        return np.stack(columns[::-1], axis=1)

    @property
    def edges(self) -> list[tuple[str, str]]:
        return [(self.names[parent], name) for parent, name in zip(self.parents, self.names, strict=True)][1:]

    def spelled_as(self, classes: Iterable[str]) -> "Taxonomy":
        """In these classes' spelling, where the tree has `ardea alba`, or `alba` under `Ardea`, for `Ardea_alba`."""
        right = respell(self.names, classes := set(classes))
        absent = {loosely(name): name for name in sorted(classes - {*self.names, *right.values()})}
        for parent, child in self.edges if absent else ():
            if child not in classes and child not in right:
                found = absent.pop(loosely(child), None) or absent.pop(loosely(f"{parent} {child}"), None)
                right |= {child: found} if found else {}
        return Taxonomy([(right.get(a, a), right.get(b, b)) for a, b in self.edges], self.source) if right else self

    def ending_at(self, classes: Sequence[str]) -> "Taxonomy":
        """Without whatever lies under these classes, so that each is a leaf. Refuses a class that is not here."""
        if missing := [name for name in classes if not self.index.get(name)]:
            raise TaxoscopeError(
                f"{self.source} has no leaf for the classes {some(missing, 20)}. "
                "Give each a row as a child, or give another --taxonomy."
            )
        above: dict[str, str] = {}  # the class that a node lies under
        wanted = set(classes)
        for parent, child in self.edges:
            if parent in wanted or parent in above:
                above[child] = above.get(parent, parent)
                if child in wanted:
                    raise TaxoscopeError(
                        f"{self.source}: the class {child!r} lies under the class {above[child]!r}. "
                        "Put them side by side, or merge their images."
                    )
        return Taxonomy([edge for edge in self.edges if edge[1] not in above], self.source) if above else self
