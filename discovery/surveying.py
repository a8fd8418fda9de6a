"""The survey that comes before training: for `discover`, and for `classes=auto`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..console import say, warn
from ..data.faults import inspect_shards, inspect_share
from ..data.ids import Ids
from ..data.loading.augment.views import Views
from ..data.loading.loader import Loader
from ..data.settings import AugmentSettings
from ..errors import some
from ..kernels.kmeans import Plan
from ..methods.backbones.building import Backbone, build_backbone, is_pretrained
from ..methods.discover.network import discovery_backbone
from ..methods.settings import DiscoverSettings, ModelSettings
from ..methods.survey.categories import survey
from ..methods.survey.sampling import sample
from ..storage import cache_folder, refresh
from ..trainer.inputs import fill_together, make_loader
from ..trainer.job import Job
from ..trainer.ranks.folders import ranks_sharing
from ..trainer.ranks.group import Group
from .continuity import categories_before
from .features import feature_cache, read_features
from .findings import Findings, name_findings
from .reporting import with_findings

COUNTING_BACKBONE = "facebook/dinov2-small"  # for a run whose own is trained from scratch
TINY = 16  # pixels; images this small are counted by their pixels
FEW = 3_000  # images. Their survey is many small operators, in which threads mostly wait for each other.


@contextmanager
def _threads_for(images: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1 if images <= FEW else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _source_of_features(job: Job, group: Group) -> tuple[Loader, Backbone | None]:
    """Return a loader of the survey's images, and the backbone for them. Tiny images have none."""
    config, side = job.config, job.shards.manifest.longest_side
    loader, model = replace(make_loader(job, group.device, group.ranks), rank=0, ranks=1), config.model
    if isinstance(config.method, DiscoverSettings):
        return loader, discovery_backbone(model, config.method.finetune)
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
    pools, (loader, backbone) = job.split.pools, _source_of_features(job, group)
    ids = sample(pools.labelled, pools.unlabelled, pools.labels, job.shards.index["digest"])
    cosines = len(ids) ** 2 + Plan(len(ids), 2 * len(pools.known), merging=True).cells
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


def _warn_of_scale(known: int, told: int | None) -> None:
    if not known:
        warn(
            f"no photo is labelled, so nothing {f'but classes={told} ' if told else ''}set the scale of the "
            "groups: they may be broader or finer than you want. Label a few photos of two or more categories."
        )
    elif known == 1 and not told:
        warn("one labelled class cannot show how far apart classes are, so the count is rough. Label another.")


def _features(job: Job, loader: Loader, ids: Ids) -> tuple[torch.Tensor, torch.Tensor]:
    say(f"Surveying {len(ids):,} images.")
    return read_features(loader, ids), torch.from_numpy(job.split.pools.labels[ids])


def _count(job: Job, loader: Loader, ids: Ids) -> dict[str, Any]:
    known = job.split.pools.known
    return survey(*_features(job, loader, ids), known, None, None, job.config.seed).estimate


def _discover(job: Job, loader: Loader, ids: Ids, told: int | None) -> dict[str, Any]:
    """Store the round's findings. Junk and copies make no category, unless the images are too few without them."""
    pools, run = job.split.pools, job.run
    faults, limits = inspect_shards(job.shards, pools.labelled, pools.unlabelled)
    if (junk := int((faults.quality != "").sum())) + (copies := int((faults.copy_of >= 0).sum())):
        say(f"Junk frames: {junk:,}. Copies: {copies:,}. The columns quality and duplicate_of mark them.")
    sound = ids[faults.sound[ids] | (pools.labels[ids] >= 0)]
    if len(sound) and len(pools.known) + (pools.labels[sound] < 0).sum() >= (told or 0):
        ids = sound
    pasts = [past for past in run.earlier() if past.survey_file.exists()]
    earlier = [Findings.load(past.survey_file) for past in pasts]
    before = categories_before(job, ids, pasts[-1], earlier[-1]) if pasts else None
    if before is not None:
        say("Only labels have changed, so photos keep their categories unless a correction speaks against that.")
    found = survey(*_features(job, loader, ids), pools.known, pools.tree, told, job.config.seed, before)
    name_findings(found, job, ids, faults, limits, earlier).save(run.survey_file)
    if found.strays:
        warn(
            f"the photos labelled {some([pools.known[label] for label in found.strays])} are typical of no group, so "
            "no other photo got that name. Check those labels, or give more photos that label."
        )
    return found.estimate


def surveyed(job: Job, group: Group, told_to_stop: Callable[[], bool], embedded: Loader | None = None) -> Job:
    """`job` with its number of classes, its estimate and, for `discover`, its findings. A resume finds them stored.

    `embedded` is a loader that has every image's features already.
    """
    config, run, pools = job.config, job.run, job.split.pools
    discovering = config.method.needs_guide
    told = config.classes if isinstance(config.classes, int) else None

    def stored() -> dict[str, Any] | None:
        return run.record()["estimate"] if run.started and (run.survey_file.exists() or not discovering) else None

    if (estimate := group.control.on_first(stored)) is None:
        ids = sample(pools.labelled, pools.unlabelled, pools.labels, job.shards.index["digest"])
        loader = replace(embedded, rank=0, ranks=1) if embedded else _feature_loader(job, group, ids, told_to_stop)
        if discovering:
            _inspect_together(job, group)

        def conduct() -> dict[str, Any]:
            began = time.monotonic()
            _warn_of_scale(len(pools.known), told)
            counted = _discover(job, loader, ids, told) if discovering else _count(job, loader, ids)
            low, high = counted["range"]
            say(
                f"Estimated {counted['classes']} categories ({low} to {high}), of which {len(pools.known)} "
                f"are known, in {time.monotonic() - began:.0f} s." + (f" Using classes={told}." if told else "")
            )
            return {**counted, "used": told is None}

        with _threads_for(len(ids)):
            estimate = group.control.on_first(conduct)
    classes = told or max(estimate["classes"], config.method.fewest_classes)
    refresh(run.folder)
    return with_findings(job._replace(config=config.model_copy(update={"classes": classes}), estimate=estimate))
