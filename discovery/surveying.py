"""The survey that comes before training: for `discover`, and for `classes=auto`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..console import say, warn
from ..data.ids import Ids
from ..data.loading.augment.views import Views
from ..data.loading.loader import Loader
from ..data.settings import AugmentSettings
from ..errors import some
from ..methods.backbones.building import build_backbone, is_pretrained
from ..methods.discover.network import discovery_backbone
from ..methods.settings import DiscoverSettings, ModelSettings
from ..methods.survey.categories import survey
from ..methods.survey.counting import count_categories
from ..methods.survey.sampling import sample
from ..storage import refresh
from ..trainer.inputs import fill_together, make_loader
from ..trainer.job import Job
from ..trainer.ranks.group import Group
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


def _feature_loader(job: Job, group: Group, ids: Ids, told_to_stop: Callable[[], bool]) -> Loader:
    """A loader whose centre views are frozen features, which the ranks compute together."""
    config, side = job.config, job.shards.manifest.longest_side
    loader, model = replace(make_loader(job, group.device, group.ranks), rank=0, ranks=1), config.model
    if isinstance(config.method, DiscoverSettings):
        backbone = discovery_backbone(model, config.method.finetune)
    elif is_pretrained(model):
        backbone = build_backbone(model)
    elif min(side, model.image_size) <= TINY:
        return loader
    else:
        model = ModelSettings(backbone=COUNTING_BACKBONE, image_size=224 if side > 64 else 126)
        loader.views = Views(AugmentSettings(centre_crop=0.875, bicubic=True), model.image_size)
        backbone = build_backbone(model)
    cache = feature_cache(loader, backbone, config.train.precision)
    loader.cached = fill_together(cache, [(ids, 1)], group, told_to_stop)
    return loader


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
        digests = job.shards.index["digest"]
        ids = sample(pools.labelled, pools.unlabelled, pools.labels, digests)
        loader = replace(embedded, rank=0, ranks=1) if embedded else _feature_loader(job, group, ids, told_to_stop)

        def conduct() -> dict[str, Any]:
            began = time.monotonic()
            features, labels = read_features(loader, ids), torch.from_numpy(pools.labels[ids])
            say(f"Surveying {len(ids):,} images.")
            if not pools.known:
                warn(
                    f"no photo is labelled, so nothing {f'but classes={told} ' if told else ''}set the scale of the "
                    "groups: they may be broader or finer than you want. Label a few photos of two or more categories."
                )
            if len(pools.known) == 1 and not told:
                warn("one labelled class cannot show how far apart classes are, so the count is rough. Label another.")
            if discovering:
                earlier = [Findings.load(past.survey_file) for past in run.earlier() if past.survey_file.exists()]
                taken = {*job.split.classes, *(job.split.tree.names if job.split.tree else ())}
                found = survey(features, labels, pools.known, pools.tree, told, config.seed)
                name_findings(found, ids, digests[ids], pools, taken, earlier).save(run.survey_file)
                counted = found.estimate
                if found.strays:
                    warn(
                        f"the photos labelled {some([pools.known[label] for label in found.strays])} stand for no "
                        "unnamed category, so none takes that name. Check those labels, or give more photos that label."
                    )
            else:
                counted = count_categories(features, labels, len(pools.known), told, config.seed).estimate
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
