"""A frozen backbone's features, which `discover` and `embed` compute alike and keep in one cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.ids import Ids
from ..data.loading.loader import Loader
from ..methods.backbones.building import Backbone
from ..records.config import Precision
from ..trainer.device.hardware import use_bfloat16
from ..trainer.trunk_cache import TrunkCache


def feature_cache(loader: Loader, backbone: Backbone, precision: Precision, name: str | None = None) -> TrunkCache:
    """Not yet filled. The backbone is moved to the loader's device."""
    backbone.eval().to(loader.device)
    backbone.mixed_precision = use_bfloat16(precision, loader.device)
    return TrunkCache(loader, backbone, 1, name)


def read_features(loader: Loader, ids: Ids) -> Tensor:
    """Of unit length, on the CPU."""
    chunks = loader.scan(ids, ("centre",), "reading features", 1024)
    return F.normalize(torch.cat([views[0].flatten(1).float().cpu() for _, views in chunks]))
