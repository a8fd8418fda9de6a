"""A job's loader, over its images or over the cached output of its frozen trunk."""

from collections.abc import Callable

import torch

from ..data.augment.views import Views
from ..data.loader import Loader
from ..data.manifest import Ids
from ..data.pixels import square_side
from ..kernels.collectives import Ranks
from ..methods.backbones import Backbone
from .hardware import decode_workers
from .job import Job
from .trunk_cache import TrunkCache


def make_loader(job: Job, device: torch.device, ranks: Ranks) -> Loader:
    config = job.config
    side = square_side(config.model.image_size, job.shards.manifest.longest_side)
    views = Views(config.augment, config.model.image_size)
    return Loader(
        job.shards, job.split.pools, views, side, config.seed, device, ranks.index, ranks.count, decode_workers()
    )


def fill_cache(
    job: Job,
    loader: Loader,
    trunk: Backbone,
    needs: list[tuple[Ids, int]],
    told_to_stop: Callable[[], bool] = lambda: False,
    on_node: tuple[int, int] = (0, 1),
) -> TrunkCache | None:
    """If the method caches, store this rank's share of each (ids, how many views) that its node lacks."""
    if not job.config.cache_views:
        return None
    cache = TrunkCache(loader, trunk, job.config.cache_views)
    cache.fill(needs, *on_node, told_to_stop)
    return cache
