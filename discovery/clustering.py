"""The clustering that comes before training: for `discover`, and for `classes=auto`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from ..console import say, warn
from ..data.faults import inspect_shards, inspect_share
from ..data.ids import Ids
from ..data.loading.augment.views import Views
from ..data.loading.loader import Loader
from ..data.settings import AugmentSettings
from ..methods.backbones.building import Backbone, build_backbone, is_pretrained
from ..methods.clustering.pipeline import Clustering, cluster
from ..methods.settings import ModelSettings
from ..records.round_files import Inputs
from ..records.rounds import DiscoveryRun
from ..storage import cache_folder, refresh
from ..trainer.inputs import fill_together, make_loader
from ..trainer.job import Job
from ..trainer.ranks.folders import ranks_sharing
from ..trainer.ranks.group import Group
from .features import feature_cache, read_features
from .findings import Findings, findings_of

COUNTING_BACKBONE = "facebook/dinov2-small"  # for a run whose own is trained from scratch
TINY = 16  # pixels; images this small are counted by their pixels
_COSINES = 40_000  # A clustering takes about as long as so many for each image.
FEW = 3_000  # images. Their clustering is many small operators, in which threads mostly wait for each other.


@contextmanager
def _threads_for(images: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1 if images <= FEW else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _source_of_features(job: Job, group: Group) -> tuple[Loader, Backbone | None]:
    """Return a loader of the clustering's images, and the backbone for them. Tiny images have none."""
    config, side = job.config, job.shards.manifest.longest_side
    loader, model = replace(make_loader(job, group.device, group.ranks), rank=0, ranks=1), config.model
    if not is_pretrained(model):
        if min(side, model.image_size) <= TINY:
            return loader, None
        model = ModelSettings(backbone=COUNTING_BACKBONE, image_size=224 if side > 64 else 126)
        loader.views = Views(AugmentSettings(centre_crop=0.875, bicubic=True), model.image_size)
    return loader, build_backbone(model)


def _feature_loader(job: Job, group: Group, ids: Ids, told_to_stop: Callable[[], bool]) -> Loader:
    """A loader whose centre views are frozen features, which the ranks compute together."""
    loader, backbone = _source_of_features(job, group)
    if backbone:
        cache = feature_cache(loader, backbone, job.config.train.precision)
        loader.cached = fill_together(cache, [(ids, 1)], group, told_to_stop)
    return loader


def counting_seconds(job: Job, group: Group) -> float:
    """Estimate the time that `classes=auto` takes, for a dry run."""
    from ..trainer.dry_run import cosine_seconds, image_seconds

    if job.config.classes != "auto":
        return 0
    (loader, backbone), ids = _source_of_features(job, group), _by_content(job)
    cosines = len(ids) * _COSINES
    if not backbone:
        return cosines * cosine_seconds(loader.blank().numel(), group.device)
    missing = feature_cache(loader, backbone, job.config.train.precision).require_room([(ids, 1)])
    embedding = missing * image_seconds(backbone, loader) / group.ranks.count
    return embedding + cosines * cosine_seconds(backbone.width, group.device)


def _inspect_together(job: Job, group: Group) -> None:
    """Only the first rank reads the records, so they are made by the ranks that have its cache."""
    peers = ranks_sharing(cache_folder(lasting=True), group)
    if peers[0] == 0 and len(peers) > 1:
        inspect_share(job.shards, peers.index(group.ranks.index), len(peers))
    group.control.exchange(None)


def _warn_of_scale(known: int, given: int | None) -> None:
    if not known:
        warn(
            f"no photo is labelled, so nothing {f'but classes={given} ' if given else ''}set the scale of the "
            "groups: they may be broader or finer than you want. Label a few photos of two or more categories."
        )
    elif known == 1 and not given:
        warn("one labelled class cannot show how far apart classes are, so the count is rough. Label another.")


def _cluster_images(job: Job, loader: Loader, ids: Ids) -> tuple[Clustering, torch.Tensor]:
    """Return the clustering of these images, and their features."""
    pools, began = job.split.pools, time.monotonic()
    given = job.config.classes if isinstance(job.config.classes, int) else None
    _warn_of_scale(len(pools.known), given)
    say(f"Clustering {len(ids):,} images.")
    features = read_features(loader, ids)
    with _threads_for(len(ids)):
        found = cluster(features.to(loader.device), torch.from_numpy(pools.labels[ids]), given)
    low, high = found.estimate["range"]
    say(
        f"Estimated {found.estimate['classes']} categories ({low} to {high}), of which {len(pools.known)} "
        f"are known, in {time.monotonic() - began:.0f} s." + (f" Using classes={given}." if given else "")
    )
    return found, features


def _by_content(job: Job) -> Ids:
    """Return the training images in an order that no file's name affects."""
    ids: Ids = np.concatenate([job.split.pools.labelled, job.split.pools.unlabelled])
    return ids[job.shards.index["digest"][ids].argsort(kind="stable")]


def counted(job: Job, group: Group, told_to_stop: Callable[[], bool]) -> Job:
    """Return a job of `classes=auto` with its number of classes. A resume finds that stored."""
    config = job.config
    if (estimate := group.control.on_first(lambda: job.run.record()["estimate"] if job.run.started else None)) is None:
        loader = _feature_loader(job, group, ids := _by_content(job), told_to_stop)
        estimate = group.control.on_first(lambda: _cluster_images(job, loader, ids)[0].estimate | {"used": True})
    classes = max(estimate["classes"], config.method.fewest_classes)
    return job._replace(config=config.model_copy(update={"classes": classes}), estimate=estimate)


def _cluster_round(job: Job, run: DiscoveryRun, inputs: Inputs, loader: Loader, ids: Ids) -> None:
    """Store a round's findings. Junk and copies make no category, unless the images are too few without them."""
    pools, given = job.split.pools, job.config.classes if isinstance(job.config.classes, int) else 0
    faults, limits = inspect_shards(job.shards, pools.labelled, pools.unlabelled)
    if (junk := int((faults.quality != "").sum())) + (copies := int((faults.copy_of >= 0).sum())):
        say(f"Junk frames: {junk:,}. Copies: {copies:,}. The columns quality and duplicate_of mark them.")
    sound = ids[faults.sound[ids] | (pools.labels[ids] >= 0)]
    if len(sound) and len(pools.known) + (pools.labels[sound] < 0).sum() >= given:
        ids = sound
    findings_of(*_cluster_images(job, loader, ids), job, inputs, ids, faults, limits).save(run)


def clustered(job: Job, run: DiscoveryRun, group: Group, embedded: Loader) -> Findings:
    """Return a round's findings. The first rank makes them, unless they are stored."""
    if not group.control.on_first(run.findings_file.exists):
        _inspect_together(job, group)
        loader, ids = replace(embedded, rank=0, ranks=1), _by_content(job)
        group.control.on_first(lambda: _cluster_round(job, run, Inputs.load(run.inputs_file), loader, ids))
    refresh(run.folder)
    return Findings.load(run)
