"""A finished round, before any correction that came after it. Arrays follow the ids of its shards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...data.ids import Ids
from ...data.taxonomy import Taxonomy
from ...inference.mixed import mixed_chances, unit
from ...records.migrations import rounds as old
from ...records.round_files import Inputs, ModelAnswers, stored_arrays
from ...records.rounds import DiscoveryRun
from .events import Event


@dataclass
class Round:
    run: DiscoveryRun
    inputs: Inputs
    model: ModelAnswers
    read_features: Callable[[], np.ndarray]
    heirs: Ids | None = None  # If it has been rewound: the category that stands for each of the stored model's.

    @property
    def number(self) -> int:
        return self.inputs.round

    @property
    def paths(self) -> list[str]:
        return self.inputs.paths

    @cached_property
    def trained_on(self) -> np.ndarray:
        """An image of the test folder is only scored."""
        return np.arange(len(self.paths)) < self.inputs.trained_on

    @cached_property
    def ids(self) -> list[str]:
        return list(self.model.ids.tolist())

    @cached_property
    def names(self) -> list[str]:
        return list(self.model.names.tolist())

    @cached_property
    def tree(self) -> Taxonomy:
        return Taxonomy(self.model.edges.tolist(), self.run.model_file)

    @cached_property
    def images(self) -> dict[str, list[int]]:
        """The images that have each content."""
        images: dict[str, list[int]] = {}
        for image, content in enumerate(self.inputs.contents):
            images.setdefault(content, []).append(image)
        return images

    def _numbered(self, labels: list[str]) -> tuple[list[str], Ids]:
        """Return the different ids among `labels`, and each image's place in them. A hidden label counts as none."""
        places = {id: place for place, id in enumerate(dict.fromkeys(["", *labels]))}
        return list(places), np.where(self.model.hidden, 0, [places[id] for id in labels])

    @cached_property
    def own(self) -> tuple[list[str], Ids]:
        return self._numbered(self.inputs.own)

    @cached_property
    def labels(self) -> tuple[list[str], Ids]:
        return self._numbered(self.inputs.labels)

    @cached_property
    def sound(self) -> np.ndarray:
        return np.asarray((self.model.quality == "") & (self.model.copy_of < 0) & self.trained_on)

    @cached_property
    def features(self) -> np.ndarray:
        """Unit rows in the clustering's metric. An image that the clustering did not see has zeros."""
        return self.read_features()

    @cached_property
    def clustered(self) -> np.ndarray:
        return np.asarray(self.features.any(axis=1))

    @cached_property
    def issued(self) -> Ids:
        """Each image's category in the round's own table: its label, or else the model's answer."""
        ids, places = self.labels
        labels = np.array([self.ids.index(id) if id in self.ids else -1 for id in ids])[places]
        return np.where(labels < 0, self.model.category, labels)

    @cached_property
    def mixed(self) -> np.ndarray:
        """For each category, the chance that it is two kinds in one."""
        parts = self.features, self.issued, np.where(self.labels[1] > 0, 1, self.model.confidence)
        rows, category, confidence = (part[self.clustered] for part in parts)
        return mixed_chances(rows, category, confidence, len(self.ids))

    def as_events(self) -> list[Event]:
        """Return a log that gives this round's own answers, for a round that is read without its run's."""
        triples = zip(self.inputs.contents, self.inputs.own, self.inputs.labels, strict=True)
        labels: dict[str, str | None] = {content: label for content, own, label in triples if label != own}
        names = {id: name for id, name in zip(self.ids, self.names, strict=True) if id != name}
        return [Event(origin="round", labels=labels, names=names, round=self.number, categories=self.ids)]


def has_answers(run: DiscoveryRun) -> bool:
    return run.started and (run.answers_file.exists() or old.has_answers(run))


def read_inputs(run: DiscoveryRun) -> Inputs:
    return Inputs.load(run.inputs_file) if run.inputs_file.exists() else old.inputs_of(run)


def read_round(run: DiscoveryRun) -> Round:
    inputs = read_inputs(run)
    model = ModelAnswers.load(run.answers_file) if run.answers_file.exists() else old.answers_of(run)

    def read_features() -> np.ndarray:
        with stored_arrays(run.findings_file) as findings:
            kept = "memory.rows" in findings
            images, rows = (
                (findings["ids"][findings["counted"]], findings["memory.rows"]) if kept else old.features_of(findings)
            )
        features = np.zeros((len(inputs.paths), rows.shape[1]), np.float32)
        features[images] = unit(rows.astype(np.float32))
        return features

    return Round(run, inputs, model, read_features)
