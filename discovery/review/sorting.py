"""A round's answers with the corrections laid over them, including those that no round has used yet."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np

from ...data.ids import Ids
from ...data.taxonomy import Taxonomy
from ...methods.survey.mixing import centres_of
from ..edits import Edit, rejected_names, with_moves
from .round import Key, Round


class Sorting:
    """`names` begin with the round's. A category that has lost all of its photos stays in them, with a size of 0."""

    def __init__(self, round: Round, edits: dict[Key, Edit], moves: dict[str, str]) -> None:
        self.round, self.edits, self.moves = round, edits, moves
        self.names, self.numbers = list(round.names), {name: number for number, name in enumerate(round.names)}
        self._spellings = {name.casefold(): name for name in reversed(round.names)}
        self._parents: dict[str, str] = {}  # of the names that are new since the round
        self.rejected: dict[int, list[str]] = {}
        labels = np.where(round.labelled, round.category, -1)
        for image in round.corrected:  # in case that correction has been undone
            labels[image] = self._number(round.own[image], "")
        for key, edit in edits.items():
            for image in round.images.get(key, ()):
                labels[image] = self._number(edit.label, edit.parent)
                if edit.rejected and not edit.label:
                    self.rejected[image] = rejected_names(edit)
        self.labelled = labels >= 0
        self.became = np.array([self._follower(category, labels) for category in range(len(round.names))])
        self.category: Ids = np.where(self.labelled, labels, self.became[round.category])
        self.confidence = np.where(self.labelled, 1, round.confidence)
        for image, names in self.rejected.items():
            if self.names[self.category[image]] in names and (others := self.alternatives(image)):
                self.category[image], self.confidence[image] = others[0]
        copies = np.flatnonzero((round.copy_of >= 0) & ~self.labelled)
        copies = copies[~np.isin(copies, list(self.rejected))]
        self.category[copies] = self.category[round.copy_of[copies]]
        self.sizes = np.bincount(self.category, minlength=len(self.names))
        self.labels = np.bincount(self.category[self.labelled], minlength=len(self.names))

    def spelled(self, name: str) -> str:
        return name if name in self.numbers else self._spellings.get(name.casefold(), name)

    def _number(self, label: str, parent: str) -> int:
        if not label:
            return -1
        if (label := self.spelled(label)) not in self.numbers:
            self.numbers[label], self._spellings[label.casefold()], self._parents[label] = (
                len(self.names),
                label,
                parent,
            )
            self.names.append(label)
        return self.numbers[label]

    def _follower(self, category: int, labels: Ids) -> int:
        """A category goes where most of its surest photos were put, unless some photo is labelled as staying."""
        surest = self.round.surest[category]
        given = labels[surest][labels[surest] >= 0]
        if not len(given) or labels[surest[0]] < 0 or (labels[self.round.category == category] == category).any():
            return category
        most = int(np.bincount(given).argmax())
        return most if 2 * (given == most).sum() > len(surest) else category

    def chances(self, images: Ids) -> np.ndarray:
        """(images, categories), with 0 for those that an image has rejected."""
        counted = np.where(self.round.copy_of[images] < 0, images, self.round.copy_of[images])
        chances = np.zeros((len(images), len(self.names)), np.float32)
        np.add.at(chances.T, self.became, self.round.evidence.chances[counted].T.astype(np.float32) + 1e-9)
        for own, image in zip(chances, images.tolist(), strict=True):
            if image in self.rejected:
                own[[self.numbers[name] for name in self.rejected[image] if name in self.numbers]] = 0
        return chances

    def alternatives(self, image: int) -> list[tuple[int, float]]:
        """The categories that it has not rejected, with their chances, the likeliest first."""
        chances = self.chances(np.array([image]))[0]
        best = [int(number) for number in (-chances).argsort(kind="stable")[:5] if chances[number]]
        return [(number, float(chances[number])) for number in best]

    def members(self, category: int) -> Ids:
        """The most doubtful first, then the labelled ones, and last junk and copies."""
        own = np.flatnonzero(self.category == category)
        members: Ids = own[np.lexsort((self.confidence[own], ~self.round.sound[own]))]
        return members

    def is_unnamed(self, category: int) -> bool:
        return not self.labels[category]

    def is_new(self, category: int) -> bool:
        """An answer can give a category labels, and still no name of the user's."""
        return self.is_unnamed(category) or bool(re.fullmatch(r"(novel|new)-\d+", self.names[category]))

    @cached_property
    def centres(self) -> np.ndarray:
        return centres_of(self.round.evidence.rows, self.category, len(self.names))

    @cached_property
    def usual_distance(self) -> float:
        """Of a photo from its category's centre."""
        cosines = np.einsum("ij,ij->i", self.round.evidence.rows, self.centres[self.category])
        return max(1e-3, float(np.median(1 - cosines[self.round.surveyed])))

    @cached_property
    def labelled_rows(self) -> tuple[Ids, np.ndarray]:
        """The labelled photos that the survey saw, and their features."""
        labelled = np.flatnonzero(self.labelled & self.round.surveyed)
        return labelled, self.round.evidence.rows[labelled]

    @cached_property
    def tree(self) -> Taxonomy:
        """With a leaf for each category, and nothing under those."""
        round, inner = self.round, self.round.tree.index.keys() - self.numbers.keys()
        named = {name: parent if parent in inner else round.tree.names[0] for name, parent in self._parents.items()}
        moves = {name: parent for name, parent in named.items() if name not in round.tree.index} | self.moves
        return with_moves(round.tree.ending_at(round.names), moves, Path("moves.csv"))

    def parent(self, name: str) -> str:
        return self.tree.names[self.tree.parents[self.tree.index[name]]]

    @property
    def pending(self) -> int:
        """How many corrections the round has not used."""
        round = self.round
        moved = (self.category != round.category) & (
            self.labelled | np.isin(np.arange(len(round.paths)), list(self.rejected))
        )
        edges = set(round.tree.edges)
        misplaced = sum(
            (parent, child) not in edges
            for child, parent in self.moves.items()
            if child in self.numbers or child in round.tree.index
        )
        return int((moved | (self.labelled != round.labelled)).sum()) + misplaced
