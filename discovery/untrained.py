"""A round that trains nothing: the survey's head, on cached features, is its model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ..errors import Stopped
from ..methods.discover.network import DiscoverNetwork, discovery_backbone
from ..methods.method import Categories
from ..methods.settings import DiscoverSettings
from ..trainer.device.hardware import use_bfloat16
from ..trainer.finishing import Model
from ..trainer.inputs import fill_together, make_loader
from ..trainer.job import Job
from ..trainer.opening import record_launch
from ..trainer.ranks.group import Group
from ..trainer.tracking.process import tracked
from .features import feature_cache
from .sharing import kept_backbone
from .surveying import surveyed


@contextmanager
def untrained(job: Job, group: Group, told_to_stop: Callable[[], bool]) -> Iterator[Model]:
    """MLflow follows the run until the block ends."""
    config, pools, loader = job.config, job.split.pools, make_loader(job, group.device, group.ranks)
    assert isinstance(config.method, DiscoverSettings)
    kept = kept_backbone(job.run, config, use_bfloat16(config.train.precision, group.device))
    backbone, name = kept or (discovery_backbone(config.model, finetune=False), None)
    cache = feature_cache(loader, backbone, config.train.precision, name)
    loader.cached = fill_together(cache, [(np.arange(len(job.shards.index)), 1)], group, told_to_stop)
    job = surveyed(job, group, told_to_stop, loader)
    assert job.guide
    torch.default_generator.manual_seed(config.seed)  # for the layer that only training would use
    network = DiscoverNetwork(backbone, config.method, Categories(job.config.class_count, pools.known, pools.tree))
    network.start_from(job.guide)
    model = Model(job, group, network.to(group.device), loader)
    group.control.on_first(lambda: record_launch(model, "torch", 0))
    if any(group.control.exchange(told_to_stop())):
        raise Stopped("Stopped after the survey, which is kept. The same command resumes.")
    with tracked(job.run, config.tracking, enabled=group.first):
        yield model
