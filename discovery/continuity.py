"""Whether a round only corrects the last one, and so starts from its answers."""

import numpy as np
import torch
from torch import Tensor

from ..data.ids import UNLABELLED, Ids
from ..records.run import Run
from ..trainer.job import Job
from .findings import Findings


def _same_settings(job: Job, past: Run) -> bool:
    before, now = past.config(), job.config
    counted_alike = now.classes == ("auto" if past.record()["estimate"]["used"] else before.classes)
    return counted_alike and (before.model, before.augment, before.seed) == (now.model, now.augment, now.seed)


def categories_before(job: Job, ids: Ids, past: Run, findings: Findings) -> Tensor | None:
    """Each image's category in the `past` round, as `survey` takes them. None if a fresh look is called for.

    So it is after other settings, a new unlabelled photo, a withdrawn label, or the labels that first set a scale.
    """
    if findings.memory is None or not past.started or not _same_settings(job, past):
        return None
    known, earlier = job.split.pools.known, [*past.record()["split"]["known"], *findings.names]
    order, digests = np.lexsort((~findings.labelled, findings.digests)), job.shards.index["digest"][ids]
    there = order[findings.digests[order].searchsorted(digests).clip(max=len(order) - 1)]
    seen, free = findings.digests[there] == digests, job.split.pools.labels[ids] == UNLABELLED
    withdrawn = ~np.isin(findings.digests[findings.labelled], digests[~free])
    if len(earlier) - len(findings.names) < 2 or not seen[free].all() or withdrawn.any():
        return None
    numbers = {name: number for number, name in enumerate(known)}
    renumbered = np.array([numbers.get(name, len(known) + place) for place, name in enumerate(earlier)])
    return torch.from_numpy(np.where(seen, renumbered[findings.targets.argmax(axis=1)[there]], -1))
