"""What a round keeps of its clustering, as `survey.npz`, and the names that its new categories take."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..data.faults import Faults
from ..data.ids import Ids
from ..inference.naming import inherited_names, is_unnamed, novel_names
from ..inference.self_check import KEY
from ..methods.clustering.model import Head, Memory, upgraded_memory
from ..methods.clustering.pipeline import Clustering
from ..methods.clustering.placement import Hierarchy, ancestry_of, deepest_likely, level_centroids
from ..methods.method import Guide
from ..records.migrations.rounds import upgraded_findings
from ..records.round_files import Inputs, save_arrays, stored_arrays
from ..records.rounds import DiscoveryRun
from ..trainer.job import Job


class Findings(NamedTuple):
    ids: Ids  # of the clustered images
    ranked: np.ndarray  # (those images, alternatives): their likeliest categories
    chances: np.ndarray  # of those
    names: np.ndarray  # of the new categories, largest first
    parents: np.ndarray  # their parents' names, in a given tree
    doubts: np.ndarray  # rows of a labelled image's id, the likelier category, and its probability
    counted: Ids  # the places in `ids` of the memory's rows
    head: Head
    hierarchy: Hierarchy
    memory: Memory | None
    faults: Faults  # of all of the round's images
    limits: dict[str, float] | None  # of quality
    estimate: dict[str, Any]  # of the number of categories

    def guide(self) -> Guide:
        ranked, chances = torch.from_numpy(self.ranked).long(), torch.from_numpy(self.chances)
        return Guide(self.ids, ranked, chances, self.head, self.hierarchy, self.memory)

    def save(self, run: DiscoveryRun) -> None:
        arrays: dict[str, Any] = self._asdict() | {
            key: json.dumps(getattr(self, key)) for key in ("limits", "estimate")
        }
        for group in ("head", "hierarchy", "memory", "faults"):
            arrays |= {f"{group}.{name}": np.asarray(part) for name, part in arrays.pop(group)._asdict().items()}
        save_arrays(run.findings_file, arrays)

    @classmethod
    def load(cls, run: DiscoveryRun) -> "Findings":
        with stored_arrays(run.findings_file) as file:
            stored = upgraded_findings(file, run)

            def tensors(group: str) -> dict[str, torch.Tensor]:
                names = (name for name in stored if name.startswith(f"{group}."))
                return {name.partition(".")[2]: torch.from_numpy(stored[name]) for name in names}

            head, memory = tensors("head") | tensors("hierarchy"), upgraded_memory(tensors("memory"))
            return cls._make(
                [
                    *(stored[name] for name in cls._fields[: cls._fields.index("head")]),
                    *(
                        kind(**{name: head[name] for name in kind._fields if name in head})
                        for kind in (Head, Hierarchy)
                    ),
                    Memory(**memory) if memory else None,
                    Faults(*(stored[f"faults.{name}"] for name in Faults._fields)),
                    *(json.loads(str(stored[key])) for key in ("limits", "estimate")),
                ]
            )


def _names(found: Clustering, job: Job, inputs: Inputs, ids: Ids) -> list[str]:
    """A new category keeps the name that most of its photos had in the last round."""
    known = job.split.pools.known
    earlier = [answer[0] if inputs.before and (answer := inputs.before[image]) else "" for image in ids.tolist()]
    numbers = {name: number for number, name in enumerate(sorted(set(earlier) - {"", *known}))}
    now, count = found.ranked[:, 0].numpy() - len(known), len(found.head.prototypes) - len(known)
    kept = inherited_names(now, np.array([numbers.get(name, -1) for name in earlier]), [*numbers], count)
    taken = {*job.split.classes, *(job.split.tree.names if job.split.tree else ())}
    kept = {place: name for place, name in kept.items() if is_unnamed(name) and name not in taken}
    fresh = iter(novel_names(count, taken, inputs.used_names))
    return [kept.get(place) or next(fresh) for place in range(count)]


def findings_of(
    found: Clustering,
    features: torch.Tensor,
    job: Job,
    inputs: Inputs,
    ids: Ids,
    faults: Faults,
    limits: dict[str, float],
) -> Findings:
    """Name and place the new categories that were `found` among the `features` of the images `ids`."""
    known, tree, classes = job.split.pools.known, job.split.pools.tree, len(found.head.prototypes)
    centroids = level_centroids(
        F.normalize(features[found.counted] - found.head.centre), found.memory.categories, classes
    )
    ancestry = ancestry_of(tree, known, centroids[:classes]) if tree else torch.zeros(classes, 0)
    rows, suggestions, chances = found.doubts
    return Findings(
        ids,
        found.ranked.int().numpy(),
        found.chances.half().numpy(),
        np.array(_names(found, job, inputs, ids), str),
        np.array(deepest_likely(tree, ancestry[len(known) :]) if tree else [], str),
        np.stack([ids[rows.numpy()], suggestions.numpy(), chances.double().numpy()], axis=1),
        found.counted.numpy(),
        found.head,
        Hierarchy(centroids, ancestry),
        found.memory,
        faults,
        limits,
        found.estimate | {"used": job.config.classes == "auto", KEY: found.hidden_label_accuracy},
    )
