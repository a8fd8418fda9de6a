"""A tree of named categories."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import TaxoscopeError, some
from .tables import read_table

MAX_DEPTH = 100
LISTS = Path(__file__).parent / "lists"


class Taxonomy:
    """Nodes in breadth-first order, siblings by name: the root is node 0, and parents precede children."""

    def __init__(
        self, edges: Iterable[tuple[str, str]], source: object = "The taxonomy", declared: Iterable[str] = ()
    ) -> None:
        self._source = source
        parent_of: dict[str, str] = {}
        for parent, child in edges:
            if parent_of.setdefault(child, parent) != parent:
                raise TaxoscopeError(
                    f"{source}: {child!r} has two parents, {parent_of[child]!r} and {parent!r}. Keep one."
                )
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
        edges, declared = [], []
        for line, (parent, child) in read_table(path, ("parent", "child")):
            if parent and not child:
                raise TaxoscopeError(f"{path}, line {line}: {parent!r} has no child. Fill it in or remove the row.")
            if parent:
                edges.append((parent, child))
            elif child:  # a top-level node
                declared.append(child)
        return cls(edges, path, declared)

    @classmethod
    def named(cls, name: str) -> "Taxonomy":
        """A packaged tree, or else a file."""
        packaged = {path.stem.removeprefix("tree_"): path for path in LISTS.glob("tree_*.csv")}
        if name not in packaged and not Path(name).exists():
            raise TaxoscopeError(f"split.taxonomy={name} does not exist. Give a file, or {some(sorted(packaged))}.")
        return cls.read(packaged.get(name, Path(name)))

    def keeping(self, leaves: Iterable[str]) -> "Taxonomy":
        """Every internal node, and these leaves alone. It does not tell where the other leaves were."""
        dropped = set(self.leaves) - set(leaves)
        return Taxonomy([edge for edge in self.edges if edge[1] not in dropped], self._source)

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

    def require(self, classes: Iterable[str]) -> None:
        """Refuse labelled classes that are not leaves of this tree."""
        leaves = set(self.leaves)
        if missing := [name for name in classes if name not in leaves]:
            raise TaxoscopeError(
                f"{self._source} has no leaf for the classes {some(missing, 20)}. "
                "Give each a row as a child and no children of its own, or give `pack` another --taxonomy."
            )
