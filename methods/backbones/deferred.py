"""A frozen backbone whose network is built only if an image reaches it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .building import Architecture, Backbone


class DeferredBackbone(Backbone):
    """For when most features are cached. `weights` are the `state_dict` of the backbone that it stands for."""

    def __init__(self, architecture: Architecture, width: int, weights: Mapping[str, Tensor]) -> None:
        nn.Module.__init__(self)
        self.architecture, self.width, self._weights = architecture, width, weights
        self.tail, self.mixed_precision = None, False

    @cached_property
    def _built(self) -> Backbone:
        with torch.random.fork_rng(devices=[]):
            built = Backbone(self.architecture)
        built.load_state_dict(self._weights)
        return built.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self._built.mixed_precision = self.mixed_precision
        features: Tensor = self._built.to(inputs.device)(inputs)
        return features

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: weight for name, weight in self._weights.items()})
