"""A job's loader, over its images or over the cached output of its frozen trunk."""

from collections.abc import Callable

import torch

from ..data.loading.augment.views import Views
from ..data.loading.loader import Loader
from ..data.loading.pixels import square_side
from ..errors import Stopped
from ..inference.devices import best_device
from ..inference.stored import Description
from ..kernels.collectives import Ranks
from ..methods.method import Classifier
from .device.hardware import decode_workers, use_bfloat16
from .device.rendering import choose_renderer
from .job import Job
from .ranks.folders import ranks_sharing
from .ranks.group import Group
from .trunk_cache import Needs, TrunkCache


def make_loader(job: Job, device: torch.device, ranks: Ranks) -> Loader:
    config = job.config
    side = square_side(config.model.image_size, job.shards.manifest.longest_side)
    views = Views(config.augment, config.model.image_size, choose_renderer(device))
    return Loader(
        job.shards, job.split.pools, views, side, config.seed, device, ranks.index, ranks.count, decode_workers()
    )


def fill_together(cache: TrunkCache, needs: Needs, group: Group, told_to_stop: Callable[[], bool]) -> TrunkCache:
    """Share out what a cache lacks among the ranks that have it in common, on one node or on all."""
    peers = ranks_sharing(cache.folder, group)
    cache.fill(needs, peers.index(group.ranks.index), len(peers), told_to_stop)
    stopped = any(group.control.exchange(told_to_stop()))
    if not stopped and cache.open().whole and group.ranks.count > 1:
        cache.fill(needs, told_to_stop=told_to_stop)  # This computes the features that other ranks could not store.
        stopped = any(group.control.exchange(told_to_stop()))
    if stopped:
        raise Stopped("Stopped while caching. What was cached is kept, and the same command resumes.")
    return cache


def stored_loader(
    job: Job, classifier: Classifier, description: Description, needs: Needs, group: Group | None = None
) -> Loader:
    """Return a loader for a stored model, which is moved to its device. With a `group`, it gives this rank's share."""
    group = group or Group(Ranks(), best_device())
    classifier.to(group.device).backbone.mixed_precision = use_bfloat16(job.config.train.precision, group.device)
    loader = make_loader(job, group.device, group.ranks)
    loader.side = description.decoded_side
    if views := job.config.method.cached_views():
        loader.cached = fill_together(TrunkCache(loader, classifier.backbone, views), needs, group, lambda: False)
    return loader
