"""The current answer: a round, with all that a person has said laid over it. Every output reads this."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...data.ids import Ids
from ...data.taxonomy import Taxonomy
from ...inference.mixed import centres_of
from ...inference.naming import is_unnamed
from ...inference.rows import CONFIDENT, Assignment, Overlay, row_id
from .events import Event
from .round import Round
from .statements import Statements


class Suggestion(NamedTuple):
    name: str
    parent: str
    score: float


def replay(round: Round, events: Sequence[Event]) -> "Assignments":
    return Assignments(round, Statements(events))


def with_moves(parents: dict[str, str], moves: dict[str, str], root: str) -> Taxonomy:
    """Return the tree of `parents` after the `moves`. A parent that it lacks goes under its root."""
    parents = parents | moves
    parents |= dict.fromkeys({*parents.values()} - {*parents, root}, root)
    return Taxonomy([(parent, child) for child, parent in parents.items()], "The tree, after its moves,")


class Assignments:
    """Categories are numbered by their present names, the round's first. One that has lost all its photos stays."""

    def __init__(self, round: Round, said: Statements) -> None:
        self.round, self.said, model = round, said, round.model
        self.names, self.numbers = list[str](), dict[str, int]()
        self.became: Ids = np.array([self._number(id) for id in round.ids])  # by the round's category
        self.of_model: Ids = self.became if round.heirs is None else self.became[round.heirs]  # by the stored model's
        self.paths, self.refiled = list(round.paths), dict[int, str]()
        self.own: Ids = self._numbers(*round.own)
        for content, number in said.refiled.items():
            if len(images := round.images.get(content, [])) > 1:
                images = [n for n in images if said.left.get(round.paths[n], 0) > said.position(round.number)]
            if number > said.position(round.number) and images:
                self.paths[images[0]], self.refiled[images[0]] = said.photos[content]
                self.own[images[0]] = -1 if model.hidden[images[0]] else self._number(self.refiled[images[0]])
        labels = self.own.copy()
        for content, id in said.labels.items():
            number = self._number(id)
            for image in round.images.get(content, ()):
                labels[image] = number
        self.labelled = labels >= 0
        self.category: Ids = np.where(self.labelled, labels, self.became[model.category])
        self.confidence = np.where(self.labelled, 1, self._confidence_after_merges())
        self.rejected = {
            image: [said.name(id) for id in ids]
            for content, ids in said.rejections.items()
            for image in round.images.get(content, ())
            if ids and not self.labelled[image]
        }
        for image, names in self.rejected.items():
            if self.names[self.category[image]] in names and (others := self.alternatives(image)):
                self.category[image], self.confidence[image] = others[0]
        copies = np.flatnonzero((model.copy_of >= 0) & ~self.labelled)
        copies = copies[~np.isin(copies, list(self.rejected))]
        for column in (self.category, self.confidence):
            column[copies] = column[model.copy_of[copies]]
        self.sizes = np.bincount(self.category, minlength=len(self.names))
        self.labels = np.bincount(self.category[self.labelled], minlength=len(self.names))

    def _number(self, id: str) -> int:
        if not id:
            return -1
        if (name := self.said.name(id)) not in self.numbers:
            self.numbers[name] = len(self.names)
            self.names.append(name)
        return self.numbers[name]

    def _numbers(self, ids: list[str], places: Ids) -> Ids:
        used = np.bincount(places, minlength=len(ids))
        numbers: Ids = np.array([self._number(id) if count else -1 for id, count in zip(ids, used, strict=True)])[
            places
        ]
        return numbers

    def _confidence_after_merges(self) -> np.ndarray:
        model = self.round.model
        if len(set(self.became.tolist())) == len(self.became):
            return model.confidence
        own = model.category[:, None]
        joined = (self.became[model.ranked] == self.became[own]) & (model.ranked != own)
        return np.asarray((model.confidence + (model.chances * joined).sum(axis=1, dtype=np.float32)).clip(max=1))

    def own_id(self, image: int) -> str:
        """Return the category of an image's folder. Of identical files, any that has one gives it."""
        twins = self.round.images[self.round.inputs.contents[image]]
        return max(self.refiled.get(twin, self.round.inputs.own[twin]) for twin in twins)

    def whereabouts(self, images: Iterable[int]) -> dict[str, tuple[str, str]]:
        """Return what an event notes of these images, as its `photos`."""
        return {self.round.inputs.contents[image]: (self.paths[image], self.own_id(image)) for image in images}

    def chances(self, images: Ids) -> np.ndarray:
        """Return (images, categories), with 0 for a category that an image is rejected from."""
        model = self.round.model
        counted = np.where(model.copy_of[images] < 0, images, model.copy_of[images])
        chances = np.zeros((len(images), len(self.names)), np.float32)
        chances[:, self.became] = 1e-9
        np.add.at(
            chances, (np.arange(len(images))[:, None], self.became[model.ranked[counted]]), model.chances[counted]
        )
        for own, image in zip(chances, images.tolist(), strict=True):
            if image in self.rejected:
                own[[self.numbers[name] for name in self.rejected[image] if name in self.numbers]] = 0
        return chances

    def alternatives(self, image: int) -> list[tuple[int, float]]:
        """Return the categories that an image may be in, with their chances, the likeliest first."""
        chances = self.chances(np.array([image]))[0]
        best = [int(number) for number in (-chances).argsort(kind="stable")[:5] if chances[number]]
        return [(number, min(1.0, float(chances[number]))) for number in best]

    def members(self, category: int) -> Ids:
        """Return a category's images: the least sure first, then the labelled ones, and last junk and copies."""
        own = np.flatnonzero(self.category == category)
        members: Ids = own[np.lexsort((self.labelled[own], self.confidence[own], ~self.round.sound[own]))]
        return members

    def is_new(self, category: int) -> bool:
        return is_unnamed(self.names[category])

    @cached_property
    def doubts(self) -> dict[int, tuple[int, float]]:
        """For labels that look wrong and that nobody has confirmed or changed: the likelier category and its chance."""
        round, found = self.round, {}
        for image, other, chance in round.model.doubts.tolist():
            image, other = int(image), int(self.became[int(other)])
            unchanged = self.labelled[image] and self.category[image] == self.became[round.issued[image]]
            if unchanged and other != self.category[image] and round.inputs.contents[image] not in self.said.confirmed:
                found[image] = other, chance
        return found

    @cached_property
    def suggestions(self) -> dict[int, list[Suggestion]]:
        """The names that are suggested for each category that is still new, the best first."""
        found, round = dict[int, list[Suggestion]](), self.round
        for issued, name, parent, score in round.model.suggestions.tolist():
            category = int(self.became[own := round.names.index(issued)])
            if self.is_new(category) and self.sizes[category] and self.origin(category) == own:
                home = parent or self.parent(name if name in self.tree.leaves else self.names[category])
                found.setdefault(category, []).append(Suggestion(name, home, float(score)))
        return found

    @cached_property
    def centres(self) -> np.ndarray:
        return centres_of(self.round.features, self.category, len(self.names))

    @cached_property
    def usual_distance(self) -> float:
        """The median distance of a photo from its category's centre."""
        cosines = np.einsum("ij,ij->i", self.round.features, self.centres[self.category])
        return max(1e-3, float(np.median(1 - cosines[self.round.clustered])))

    @cached_property
    def labelled_rows(self) -> tuple[Ids, np.ndarray]:
        """The labelled photos that the clustering saw, and their features."""
        labelled = np.flatnonzero(self.labelled & self.round.clustered)
        return labelled, self.round.features[labelled]

    @cached_property
    def moves(self) -> dict[str, str]:
        return {self.said.name(node): parent for node, parent in self.said.moves.items()}

    def origin(self, category: int) -> int | None:
        """Return the round's category that one comes from: by its name, or else by most of its photos."""
        if len(own := np.flatnonzero(self.became == category).tolist()):
            return int(next((number for number in own if self.round.names[number] == self.names[category]), own[0]))
        photos = self.round.model.category[self.category == category]
        return int(np.bincount(photos).argmax()) if len(photos) else None

    @cached_property
    def tree(self) -> Taxonomy:
        """A leaf for each category, with nothing under it. A name that the tree lacks takes the place of its origin."""
        issued = self.round.tree.ending_at(self.round.names)
        root, parents = issued.names[0], {child: parent for parent, child in issued.edges}
        places = [parents.pop(name) for name in self.round.names]
        for number, name in enumerate(self.names):
            if name not in parents and name != root:
                parents[name] = root if (origin := self.origin(number)) is None else places[origin]
        known = {*parents, *self.moves.values()}
        return with_moves(parents, {node: parent for node, parent in self.moves.items() if node in known}, root)

    def parent(self, name: str) -> str:
        return self.tree.names[self.tree.parents[self.tree.index[name]]]

    def edges(self) -> list[tuple[str, str]]:
        """Return the tree with the subgroups under each category that is still as the round found it."""
        round = self.round
        kept = {name for name, number in zip(round.names, self.became, strict=True) if self.names[number] == name}
        subgroups = [edge for edge in round.tree.edges if edge[0] in kept and edge[1] not in self.tree.index]
        edges, issued = (
            [*self.tree.edges, *subgroups],
            [(parent, child) for parent, child in round.model.edges.tolist()],
        )
        return issued if set(edges) == set(issued) else edges

    @property
    def pending(self) -> int:
        """How many labels, names and moves the round has not used. A rejection needs no round."""
        round, (ids, places) = self.round, self.round.labels
        used = np.array([self.numbers.get(self.said.name(id), -2) if id else -1 for id in ids])[places]
        renamed = sum(self.names[number] != name for number, name in zip(self.became, round.names, strict=True))
        issued = set(round.tree.edges)
        moved = sum((parent, node) not in issued for node, parent in self.moves.items() if node in self.tree.index)
        return int((np.where(self.labelled, self.category, -1) != used).sum()) + renamed + moved

    def row_id(self, image: int) -> str:
        content = self.round.inputs.contents[image]
        return row_id(content, self.round.number, self.said.revisions.get(content, 0), self.names[self.category[image]])

    def _node(self, image: int) -> str:
        round, name = self.round, self.names[int(self.category[image])]
        issued, node = round.names[int(round.model.category[image])], round.tree.names[int(round.model.node[image])]
        if self.labelled[image] or (self.confidence[image] > CONFIDENT and (name != issued or node == issued)):
            return name
        above = self.tree.index.get(node) in self.tree.paths[self.tree.index[name]].tolist()
        return node if above else self.tree.names[0]

    def rows(self, images: Iterable[int] | None = None) -> Iterator[Assignment]:
        """Yield the rows of `assignments.csv` for these images, or for all in the order of their paths."""
        model = self.round.model
        for image in self.by_path() if images is None else images:
            name, labelled = self.names[self.category[image]], bool(self.labelled[image])
            yield Assignment(
                path=self.paths[image],
                category=name,
                novel=is_unnamed(name),
                confidence=round(float(self.confidence[image]), 4),
                parent=self.parent(name),
                node=self._node(image),
                unfamiliar=None if model.unfamiliar[image] < 0 else bool(model.unfamiliar[image]) and not labelled,
                quality=str(model.quality[image]),
                duplicate_of=self.paths[model.copy_of[image]] if model.copy_of[image] >= 0 else "",
                source="user" if labelled else "model",
                id=self.row_id(image),
            )

    def _corrected(self, path: str, content: str, answer: str) -> dict[str, object]:
        """Return the cells in which what a person said of a photo differs from a model's `answer`."""
        said, twins = self.said, self.round.images.get(content, ())
        images = [image for image in twins if self.paths[image] == path] or twins
        filed = (
            self.names[self.own[image]] for image in images if self.own[image] >= 0 and self.round.model.knows_labels
        )
        if name := said.name(said.labels[content]) if content in said.labels else next(filed, ""):
            cells = {"category": name, "novel": is_unnamed(name), "confidence": 1.0, "parent": self.parent(name)}
            return cells | {"node": name, "source": "user"}
        follows_twin = self.round.model.knows_labels and self.labelled[list(twins)].any()
        if images and (follows_twin or self.round.heirs is not None or answer in self.rejected.get(images[0], ())):
            row = dict(next(self.rows(images[:1])))
            return {key: row[key] for key in ("category", "novel", "confidence", "parent", "node")}
        return {}

    def overlay(self) -> Overlay:
        """Return what `predict` lays over the round's model."""
        names = [self.names[number] for number in self.of_model]
        return Overlay(names, self.edges(), self._corrected, self.round.number, self.said.revisions)

    def by_path(self) -> list[int]:
        return sorted(range(len(self.paths)), key=self.paths.__getitem__)
