"""The features that `discover` and `embed` keep, for a predictor that meets its images a few at a time."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from ..cache import Store
from ..data.loading.pixels import as_floats, upload
from ..data.shards.manifest import digest
from ..data.sources.images import Frame
from ..methods.backbones.building import Backbone

FORMAT = 1


def cache_name(trunk: Backbone, *seen: object) -> str:
    """Return a hash of all that decides a network's output, but for the image. `seen` says how views are made."""
    name = hashlib.sha256(repr((FORMAT, *seen, trunk.architecture, trunk.mixed_precision)).encode())
    for key, weight in trunk.state_dict().items():
        if not key.startswith("tail."):
            name.update(weight.cpu().numpy().tobytes())
    return name.hexdigest()[:16]


class FeatureCache:
    def __init__(self, backbone: Backbone, frame: Frame, device: torch.device) -> None:
        self._backbone, self._frame, self._device = backbone, frame, device
        self._store = Store(f"features-{cache_name(backbone, frame)}")

    def _features(self, stored: list[bytes]) -> Tensor:
        found = self._store.get(keys := [digest(image) for image in stored])
        if missing := {key: image for key, image in zip(keys, stored, strict=True) if key not in found}:
            framed = as_floats(np.stack([self._frame.cut(image) for image in missing.values()]), self._device)
            for key, feature in zip(missing, self._backbone(framed).half().cpu().numpy(), strict=True):
                found[key] = feature.tobytes()
                if np.isfinite(feature).all():
                    self._store.put({key: found[key]})
        return upload(np.stack([np.frombuffer(found[key], np.float16) for key in keys]), self._device)

    @contextmanager
    def opened(self) -> Iterator[Callable[[list[bytes]], Tensor]]:
        """Yield a function from stored images to their features. New ones are kept, however the block ends."""
        with closing(self._store.refresh()):
            yield self._features
