"""What a round keeps of its survey, as `survey.npz`, and the names that its new categories take."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch

from ..data.faults import Faults
from ..data.ids import Ids
from ..errors import TaxoscopeError
from ..inference.naming import inherited_names, novel_names
from ..methods.method import Guide
from ..methods.survey.categories import Survey
from ..methods.survey.head import Head
from ..methods.survey.memory import Memory
from ..storage import replacing
from ..trainer.job import Job

_HEAD, _MEMORY, _FAULTS = "head.", "memory.", "faults."


class Findings(NamedTuple):
    ids: Ids
    digests: np.ndarray
    targets: np.ndarray  # (images, categories) probabilities
    names: np.ndarray  # of the new categories, largest first
    parents: np.ndarray  # their parents' names, in a given tree
    doubts: np.ndarray  # rows of a labelled image's id, the likelier category, and its probability
    head: Head
    # Release 1 stored none of the rest.
    memory: Memory | None
    labelled: np.ndarray  # which of `ids` are
    faults: Faults | None  # of all of the round's images
    limits: dict[str, float] | None  # of quality
    counted: Ids  # the places in `ids` of the memory's rows

    def guide(self) -> Guide:
        return Guide(self.ids, torch.from_numpy(self.targets), self.head, self.memory, self.counted)

    def new_categories(self) -> Ids:
        """By image: its place among the new categories, or less than 0."""
        places: Ids = self.targets.argmax(axis=1) - (self.targets.shape[1] - len(self.names))
        return places

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = self._asdict() | {"limits": json.dumps(self.limits)}
        for prefix in (_HEAD, _MEMORY, _FAULTS):
            arrays |= {prefix + name: np.asarray(part) for name, part in arrays.pop(prefix[:-1])._asdict().items()}
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Findings":
        try:
            with np.load(path, allow_pickle=False) as stored:
                head = Head(*(torch.from_numpy(stored[_HEAD + name]) for name in Head._fields))
                arrays = [stored[name] for name in cls._fields[: cls._fields.index("head")]]
                if "limits" not in stored:
                    return cls._make(
                        [*arrays, head, None, np.zeros(len(arrays[0]), bool), None, None, np.arange(len(arrays[0]))]
                    )
                memory = Memory(*(torch.from_numpy(stored[_MEMORY + name]) for name in Memory._fields))
                faults = Faults(*(stored[_FAULTS + name] for name in Faults._fields))
                limits = json.loads(str(stored["limits"]))
                return cls._make([*arrays, head, memory, stored["labelled"], faults, limits, stored["counted"]])
        except (BadZipFile, ValueError, EOFError, KeyError, TypeError, NotImplementedError, OSError):
            raise TaxoscopeError(f"{path} is damaged. Restore it, or remove it and run the command again.") from None


def _names(
    now: Ids, digests: np.ndarray, how_many: int, taken: Collection[str], earlier: Sequence[Findings]
) -> list[str]:
    kept: dict[int, str] = {}
    if earlier:
        last = earlier[-1]
        _, here, there = np.intersect1d(digests, last.digests, return_indices=True)
        kept = inherited_names(now[here], last.new_categories()[there], last.names.tolist(), how_many)
        kept = {place: name for place, name in kept.items() if name not in taken}
    fresh = iter(novel_names(how_many, taken, (name for past in earlier for name in past.names)))
    return [kept.get(place) or next(fresh) for place in range(how_many)]


def name_findings(
    survey: Survey, job: Job, ids: Ids, faults: Faults, limits: dict[str, float], earlier: Sequence[Findings]
) -> Findings:
    """`earlier` rounds' categories keep their names."""
    pools, digests = job.split.pools, job.shards.index["digest"][ids]
    taken = {*job.split.classes, *(job.split.tree.names if job.split.tree else ())}
    known, (rows, suggestions, certainties) = len(pools.known), survey.doubts
    new = survey.targets.argmax(dim=1).numpy() - known
    return Findings(
        ids,
        digests,
        survey.targets.half().numpy(),
        np.array(_names(new, digests, survey.targets.shape[1] - known, taken, earlier), str),
        np.array([pools.tree.names[node] for node in survey.parents] if pools.tree else [], str),
        np.stack([ids[rows.numpy()], suggestions.numpy(), certainties.double().numpy()], axis=1),
        survey.head,
        survey.memory,
        pools.labels[ids] >= 0,
        faults,
        limits,
        survey.counted.numpy(),
    )
