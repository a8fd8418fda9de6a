"""From features to TIDA's losses: everything in a step that is not the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...kernels.collectives import ALONE, Ranks
from ...kernels.operators import Operators
from ..settings import TidaSettings
from .targets import class_prior, mix, target_table

# Past this many logits, rows go in chunks that are computed again in the backward pass.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class Heads:
    settings: TidaSettings
    sizes: list[int]
    known: int
    operators: Operators
    ranks: Ranks = ALONE

    @property
    def aligned(self) -> bool:
        return len(self.sizes) > 1 and (self.settings.align_coarse or self.settings.align_fine)

    def log_prior(self, labelled: Tensor, images: int, cosines: Tensor | None = None) -> Tensor:
        """(2, sum(sizes)). `labelled` counts the labels of each prototype; `cosines` rank them by mass."""
        masses: Sequence[Tensor | None] = [None] * len(self.sizes)
        if cosines is not None:
            own = (cosines / self.settings.sinkhorn_epsilon).logsumexp(dim=1)
            top = self.ranks.max(own)
            masses = (top + self.ranks.sum((own - top).exp()).log()).split(self.sizes, dim=1)
        priors = [
            class_prior(counts, images, mass, self.settings.imbalance).expand(2, -1)
            for counts, mass in zip(labelled.split(self.sizes), masses, strict=True)
        ]
        return torch.cat(priors, dim=1).log()

    def cosines(self, features: Tensor, prototypes: Tensor) -> Tensor:
        """From (levels, views, rows, width) to (views, rows, sum(sizes))."""
        flat = self.operators.affinity(features.flatten(1, 2), prototypes, self.sizes, False)
        return flat.view(*features.shape[1:3], -1)

    def targets(self, cosines: Tensor, log_prior: Tensor, labels: Tensor) -> Tensor:
        """Return the target table of this rank's rows, from the cosines of their three weak views.

        Mixup pairs the last of them with the next rank's first, so `labels` and the table have that row too.
        """
        settings, ranks = self.settings, self.ranks
        assigned = self.operators.sinkhorn(
            cosines[1:], log_prior, self.sizes, settings.sinkhorn_epsilon, settings.sinkhorn_iterations, ranks
        )
        firsts = ranks.gather(torch.cat([cosines[:1, 0], assigned[:, 0]])[None], ranks.count)
        following = firsts[(ranks.index + 1) % ranks.count, :, None]
        own, assigned = torch.cat([cosines[0], following[0]]), torch.cat([assigned, following[1:]], dim=1)
        return target_table(own, assigned, labels, self.sizes, self.known, settings.harden).flatten(0, 1)

    def losses(
        self,
        features: Tensor,
        prototypes: Tensor,
        table: Tensor,
        temperatures: Tensor,
        rows: Tensor,
        weight: float,
    ) -> Tensor:
        """Each row's discovery loss at every level (Eq. 2), then its alignment losses (Eq. 5)."""
        extra = (len(self.sizes) - 1) * self.aligned
        segments = self.sizes + self.sizes[:1] * extra
        starts = [*accumulate(self.sizes[:-1], initial=0), *[0] * extra]

        def of(features: Tensor, rows: Tensor) -> Tensor:
            logits = self.operators.affinity(features, prototypes, self.sizes, self.aligned)
            targets = mix(table, rows, weight)
            return self.operators.soft_cross_entropy(logits, targets, mix(temperatures, rows, weight), segments, starts)

        most = max(1, CHUNK_LOGITS[features.device.type] // sum(segments))
        if features.shape[1] <= most:
            return of(features, rows)
        chunks = zip(features.split(most, dim=1), rows.split(most, dim=1), strict=True)
        return torch.cat([checkpoint(of, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
