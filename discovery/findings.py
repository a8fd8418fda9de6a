"""What a round keeps of its survey, as `survey.npz`, and the names that its new categories take."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.faults import Faults
from ..data.ids import Ids
from ..inference.naming import inherited_names, is_unnamed, novel_names
from ..inference.self_check import KEY
from ..methods.method import Guide
from ..methods.survey.categories import Survey
from ..methods.survey.head import Head
from ..methods.survey.memory import Memory
from ..records.migrations.rounds import upgraded_survey
from ..records.round_files import Inputs, save_arrays, stored_arrays
from ..records.rounds import DiscoveryRun
from ..trainer.job import Job


class Findings(NamedTuple):
    ids: Ids  # of the surveyed images
    targets: np.ndarray  # (those images, categories): probabilities
    names: np.ndarray  # of the new categories, largest first
    parents: np.ndarray  # their parents' names, in a given tree
    doubts: np.ndarray  # rows of a labelled image's id, the likelier category, and its probability
    counted: Ids  # the places in `ids` of the memory's rows
    head: Head
    memory: Memory | None
    faults: Faults  # of all of the round's images
    limits: dict[str, float] | None  # of quality
    estimate: dict[str, Any]  # of the number of categories

    def guide(self) -> Guide:
        return Guide(self.ids, torch.from_numpy(self.targets), self.head, self.memory, self.counted)

    def save(self, run: DiscoveryRun) -> None:
        arrays: dict[str, Any] = self._asdict() | {
            key: json.dumps(getattr(self, key)) for key in ("limits", "estimate")
        }
        for group in ("head", "memory", "faults"):
            arrays |= {f"{group}.{name}": np.asarray(part) for name, part in arrays.pop(group)._asdict().items()}
        save_arrays(run.survey_file, arrays)

    @classmethod
    def load(cls, run: DiscoveryRun) -> "Findings":
        with stored_arrays(run.survey_file) as file:
            stored = upgraded_survey(file, run)

            def tensors(group: str, names: tuple[str, ...]) -> list[torch.Tensor]:
                return [torch.from_numpy(stored[f"{group}.{name}"]) for name in names]

            return cls._make(
                [
                    *(stored[name] for name in cls._fields[: cls._fields.index("head")]),
                    Head(*tensors("head", Head._fields)),
                    Memory(*tensors("memory", Memory._fields)) if "memory.rows" in stored else None,
                    Faults(*(stored[f"faults.{name}"] for name in Faults._fields)),
                    *(json.loads(str(stored[key])) for key in ("limits", "estimate")),
                ]
            )


def categories_before(inputs: Inputs, ids: Ids, known: tuple[str, ...]) -> tuple[Ids, list[str]]:
    """Return each image's category in the last round or -1, numbered from the `known` classes on, and their names."""
    earlier = [inputs.before[image] if inputs.before else None for image in ids.tolist()]
    names = list(dict.fromkeys([*known, *sorted({answer[0] for answer in earlier if answer})]))
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[answer[0]] if answer else -1 for answer in earlier]), names


def name_findings(
    survey: Survey, job: Job, inputs: Inputs, ids: Ids, faults: Faults, limits: dict[str, float]
) -> Findings:
    """A new category keeps the name that most of its photos had in the last round."""
    pools, known, (rows, suggestions, certainties) = job.split.pools, len(job.split.pools.known), survey.doubts
    taken = {*job.split.classes, *(job.split.tree.names if job.split.tree else ())}
    before, names = categories_before(inputs, ids, pools.known)
    now, count = survey.targets.argmax(dim=1).numpy() - known, survey.targets.shape[1] - known
    kept = inherited_names(now, before - known, names[known:], count)
    kept = {place: name for place, name in kept.items() if is_unnamed(name) and name not in taken}
    fresh = iter(novel_names(count, taken, inputs.used_names))
    return Findings(
        ids,
        survey.targets.half().numpy(),
        np.array([kept.get(place) or next(fresh) for place in range(count)], str),
        np.array([pools.tree.names[node] for node in survey.parents] if pools.tree else [], str),
        np.stack([ids[rows.numpy()], suggestions.numpy(), certainties.double().numpy()], axis=1),
        survey.counted.numpy(),
        survey.head,
        survey.memory,
        faults,
        limits,
        survey.estimate | {"used": job.config.classes == "auto", KEY: survey.hidden_label_accuracy},
    )
