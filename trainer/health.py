"""Watching the steps for divergence and collapse, with one trip to the host for many steps."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import warn
from ..errors import Diverged, TaxoscopeError
from ..kernels.collectives import Ranks
from ..methods.method import Outcome

MAX_UNCHECKED = 100  # steps
COLLAPSED = 1e-4  # mean squared distance of unit features from their centre
IMAGES_PER_CLASS = 30  # seen before a prototype that won none is called empty


class Health:
    def __init__(self, names: list[str], classes: int, images: int, ranks: Ranks, settled: int) -> None:
        """A step has `images` that can win a prototype. Warnings wait for step `settled`, since an untrained network
        looks collapsed too.
        """
        self._names, self._classes, self._ranks, self._settled = names, classes, ranks, settled
        self._terms: list[Tensor] = []
        self._choices: list[Tensor] = []
        self._features = torch.empty(0)
        self._metrics: Mapping[str, Tensor] = {}
        self._wins = torch.zeros(classes, dtype=torch.int64)
        self._images, self._seen = images, 0
        self._warned: set[str] = set()

    def add(self, outcome: Outcome) -> None:
        self._terms.append(outcome.terms)
        self._choices.append(outcome.choices)
        self._features, self._metrics = outcome.features, outcome.metrics

    @property
    def due(self) -> bool:
        return len(self._terms) >= MAX_UNCHECKED

    def check(self, step: int) -> dict[str, float]:
        """The metrics of `step`, the last one added. Every rank raises if any rank's loss was not finite."""
        history = self._ranks.mean(torch.stack(self._terms)).tolist()
        choices = torch.cat(self._choices)
        wins = self._ranks.sum(choices.cpu().bincount(minlength=self._classes).to(choices.device)).cpu()
        self._terms, self._choices = [], []
        for number, terms in enumerate(history, step - len(history) + 1):
            if bad := [name for name, term in zip(self._names, terms, strict=True) if not math.isfinite(term)]:
                raise Diverged(
                    f"The loss is not finite at step {number}, in {', '.join(bad)}. The last good checkpoint is "
                    "kept. Resume with train.precision=fp32, or lower train.lr in a new run."
                )
        spread = self._spread()
        if step >= self._settled:
            if spread < COLLAPSED and self._images > 1:
                self._warn_once("collapse", f"collapse at step {step}: all images have nearly the same feature.")
            self._wins += wins
            self._seen += len(history) * self._images
            if self._seen >= IMAGES_PER_CLASS * self._classes:
                if empty := int((self._wins == 0).sum()):
                    self._warn_once(
                        "empty",
                        f"{empty} of {self._classes} prototypes are empty at step {step}: they won none of the last "
                        f"{self._seen:,} images.",
                    )
                self._wins.zero_()
                self._seen = 0
        return {
            "loss": math.fsum(history[-1]),
            **{f"loss_{name}": term for name, term in zip(self._names, history[-1], strict=True)},
            "prototypes_used": int((wins > 0).sum()),
            "feature_spread": spread,
            **self._own_metrics(),
        }

    def _own_metrics(self) -> dict[str, float]:
        """Return the mean over ranks of each of the method's metrics. JSON cannot hold those that are not finite."""
        if not (names := sorted(self._metrics)):
            return {}
        values = [torch.as_tensor(self._metrics[name]).detach().to(self._features.device).float() for name in names]
        for name, value in zip(names, values, strict=True):
            if value.numel() != 1 or not str(name).isidentifier():
                raise TaxoscopeError(
                    f"Outcome.metrics[{name!r}] has {value.numel()} values. Give each metric one value, and a name of "
                    "letters, digits and underscores."
                )
        means = self._ranks.mean(torch.cat([value.flatten() for value in values])).tolist()
        return {f"method_{name}": mean for name, mean in zip(names, means, strict=True) if math.isfinite(mean)}

    def _spread(self) -> float:
        """Return the mean squared distance of all ranks' unit features from their centre."""
        features = F.normalize(self._features.double(), dim=1)
        sums = self._ranks.sum(torch.stack([features, features.square(), torch.ones_like(features)]).sum(dim=1))
        mean, squares = sums[:2] / sums[2].clamp_min(1)
        return max(0.0, float((squares - mean.square()).sum()))

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"{text} If that lasts, lower train.lr or raise train.batch_size.")
