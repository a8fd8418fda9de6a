"""A finished round, as the review page reads it. Arrays follow the ids of its shards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ...data.ids import UNLABELLED, Ids
from ...data.shards import Shards
from ...data.sources.labels import plain_path
from ...data.sources.tables import read_records
from ...data.taxonomy import Taxonomy
from ...errors import TaxoscopeError
from ...methods.survey.mixing import mixed_chances, unit
from ...records.run import Run
from ..contents import stored_contents
from ..edits import ANCHORS, Edit, issued_tree
from ..findings import Findings

Key = tuple[str, str]  # what an edit knows a photo by: its content, or its path if that is unknown, and its own label
_COLUMNS = ("path", "category", "confidence", "unfamiliar", "quality", "duplicate_of")


class Evidence(NamedTuple):
    """From the round's survey. An image that it did not see has zeros."""

    rows: np.ndarray  # unit features
    chances: np.ndarray  # (images, categories)
    placed: dict[str, float]  # for each new category in a given tree, the chance that its parent is right
    doubted: list[int]  # labelled images that look like something else


@dataclass
class Round:
    number: int
    names: list[str]  # of the categories, the known ones first
    known: int
    tree: Taxonomy
    paths: list[str]
    contents: list[str]  # empty where the round noted none
    own: list[str]  # each image's label by its folder or the user's table
    labelled: np.ndarray  # by those, or by a correction that this round has used
    trained_on: np.ndarray  # an image that is held out for scoring has a label that the round may not know
    category: Ids
    confidence: np.ndarray
    unfamiliar: np.ndarray
    quality: list[str]
    copy_of: Ids
    look: Callable[[], Evidence]

    @cached_property
    def evidence(self) -> Evidence:
        return self.look()

    @cached_property
    def sound(self) -> np.ndarray:
        return np.asarray((np.array(self.quality) == "") & (self.copy_of < 0) & self.trained_on)

    @cached_property
    def surveyed(self) -> np.ndarray:
        return np.asarray(self.evidence.rows.any(axis=1))

    @cached_property
    def mixed(self) -> np.ndarray:
        parts = self.evidence.rows, self.category, self.confidence
        rows, category, confidence = (part[self.surveyed] for part in parts)
        return mixed_chances(rows, category, confidence, len(self.names))

    @cached_property
    def surest(self) -> list[Ids]:
        """For each category, its labelled images or, if it is new, those that would hold it in place."""
        order = np.lexsort((-self.confidence, ~self.sound, ~self.labelled, self.category))
        members = np.split(order, self.category[order].searchsorted(np.arange(1, len(self.names))))
        return [own[self.labelled[own]] if n < self.known else own[:ANCHORS] for n, own in enumerate(members)]

    @cached_property
    def corrected(self) -> list[int]:
        """The images whose label in this round is not their own."""
        labels = (
            self.names[category] if given else "" for category, given in zip(self.category, self.labelled, strict=True)
        )
        return [image for image, label in enumerate(labels) if label != self.own[image] and self.trained_on[image]]

    def key(self, image: int) -> Key:
        return self.contents[image] or self.paths[image], self.own[image]

    @cached_property
    def images(self) -> dict[Key, list[int]]:
        images: dict[Key, list[int]] = {}
        for image in range(len(self.paths)):
            images.setdefault(self.key(image), []).append(image)
        return images

    @cached_property
    def _at(self) -> dict[str, int]:
        return {plain_path(path): image for image, path in enumerate(self.paths)}

    @cached_property
    def _own_names(self) -> set[str]:
        return set(self.own)

    def key_of(self, edit: Edit) -> Key:
        """A row with no content, or in a round that noted none, goes by its path."""
        if not (edit.content.startswith("c") and self.contents[0]) and plain_path(edit.path) in self._at:
            return self.key(self._at[plain_path(edit.path)])
        return edit.content or edit.path, edit.replaced if edit.replaced in self._own_names else ""


def _evidence(run: Run, images: int, names: list[str], known: int, tree: Taxonomy | None) -> Evidence:
    found = Findings.load(run.survey_file)
    columns = [*range(known), *(known + found.names.tolist().index(name) for name in names[known:])]
    chances = np.zeros((images, len(names)), np.float16)
    chances[found.ids] = found.targets[:, columns]
    # Release 1 kept no features, so there images are alike if their probabilities are.
    features = found.memory.rows.numpy() if found.memory else np.sqrt(found.targets)
    rows = np.zeros((images, features.shape[1]), np.float32)
    rows[found.ids[found.counted]] = unit(features.astype(np.float32))
    if found.memory:  # a labelled image's target is its label, which says nothing of what else it may be
        given = found.ids[found.counted][found.labelled[found.counted]]
        logits = (
            float(found.head.sharpness) * rows[given] @ found.head.prototypes.numpy().T + found.head.log_prior.numpy()
        )
        chances[given] = softmax(logits, axis=1)[:, columns]
    placed = {
        name: float(found.head.ancestry[category, tree.index[parent]])
        for category, (name, parent) in enumerate(
            zip(found.names.tolist(), found.parents.tolist(), strict=False), known
        )
        if tree
    }
    return Evidence(rows, chances, placed, found.doubts[:, 0].astype(int).tolist())


def read_round(run: Run, shards: Shards, edits: list[Edit]) -> Round:
    """`edits` tell which labels were the photos' own, in a round that did not note that."""
    record, paths = run.record(), list(shards.paths())
    issued = [row for _, row in read_records(run.issued_file, _COLUMNS[:3], _COLUMNS)]
    if len(issued) != len(paths):
        raise TaxoscopeError(f"{run.issued_file} is damaged. Remove {run.results_file}, and run `discover` again.")
    rows = [issued[place] for place in np.argsort(sorted(range(len(paths)), key=paths.__getitem__))]
    known, plain = record["split"]["known"], {plain_path(path): image for image, path in enumerate(paths)}
    names = [*known, *sorted({row["category"] for row in rows} - {*known})]
    numbers, labels = {name: number for number, name in enumerate(names)}, shards.index["label"].astype(np.int64)
    trained_on = np.arange(len(paths)) < shards.manifest.counts["train"]
    if contents := stored_contents(run):
        hashes, own = zip(*(contents.photos[plain_path(path)] for path in paths), strict=True)
    else:
        replaced, given = {plain_path(edit.path): edit.replaced for edit in edits}, [*shards.manifest.classes, ""]
        hashes = ("",) * len(paths)
        own = tuple(replaced.get(plain_path(path), given[label]) for path, label in zip(paths, labels, strict=True))
    placing = Taxonomy(record["model"]["tree"]) if record["model"].get("tree") else None
    return Round(
        run.round,
        names,
        len(known),
        issued_tree(run),
        paths,
        list(hashes),
        list(own),
        (labels != UNLABELLED) & trained_on,
        trained_on,
        np.array([numbers[row["category"]] for row in rows]),
        np.array([row["confidence"] for row in rows], np.float32),
        np.array([row["unfamiliar"] == "true" for row in rows]),
        [row["quality"] for row in rows],
        np.array([plain.get(plain_path(row["duplicate_of"]), -1) for row in rows]),
        lambda: _evidence(run, len(paths), names, len(known), placing),
    )
