"""From a job to its method, and to everything else that a step needs."""

from collections.abc import Callable
from functools import partial

import torch

from ..console import say
from ..data.loading.loader import Loader
from ..data.split import Pools
from ..kernels.operators import Operators
from ..methods.backbones.building import build_backbone, tail_blocks
from ..methods.lookup import method_class
from ..methods.method import Context, Method
from .checkpoints import format as checkpoints
from .checkpoints.saver import Saver
from .device.graphs import record_passes
from .device.hardware import use_bfloat16
from .engine import Engine
from .health import Health
from .inputs import fill_together, make_loader
from .job import Job
from .loop import Loop
from .ranks.group import Group
from .schedule import warn_of_odd_rates
from .trunk_cache import Needs, TrunkCache


def make_method(job: Job, group: Group, operators: Operators) -> Method:
    config, train, kind = job.config, job.config.train, method_class(job.config.method.name)
    torch.manual_seed(config.seed)
    backbone = build_backbone(config.model, kind.needs_pretrained)
    if config.method.trains_backbone():
        backbone.cut(tail_blocks(config.model))
    backbone.mixed_precision = use_bfloat16(train.precision, group.device)
    if config.checkpoint.activations:
        backbone.checkpoint_activations()
    torch.backends.cudnn.allow_tf32 = train.precision != "fp32"
    sizes = train.steps, train.batch_size
    context = Context(config.class_count, job.split.pools, config.seed, *sizes, group.ranks, operators, job.guide)
    method = kind(backbone, config.method, context)
    method.require_complete()
    return method.to(group.device)


def what_learns(method: Method) -> str:
    """Return a sentence that says how many weights the optimiser updates, and which of the backbone's."""
    backbone, learning = method.final.backbone, sum(p.numel() for p in method.parameters() if p.requires_grad)
    if not backbone.tail:
        part = "the whole backbone" if method.settings.trains_backbone() else "none of the backbone"
        return f"{learning:,} weights learn, with {part}."
    own = sum(p.numel() for block in backbone.tail.blocks for p in block.parameters())
    total = sum(p.numel() for part in (backbone.network, backbone.tail) for p in part.parameters())
    return (
        f"{learning:,} weights learn. With model.train_blocks={backbone.tail_blocks}, those include {own:,} of the "
        f"backbone's {total:,}."
    )


def cache_needs(job: Job, pools: Pools) -> Needs:
    views = job.config.method.cached_views()
    return [(pools.labelled, views), (pools.unlabelled, views), (job.split.scored, 1)]


def training_loader(job: Job, group: Group, method: Method, told_to_stop: Callable[[], bool] = lambda: False) -> Loader:
    """Return a loader of the method's images, or of its cache, which is filled first."""
    loader = make_loader(job, group.device, group.ranks)
    loader.pools = method.pools
    if views := job.config.method.cached_views():
        cache = TrunkCache(loader, method.final.backbone, views)
        loader.cached = fill_together(cache, cache_needs(job, method.pools), group, told_to_stop)
    return loader


def make_loop(job: Job, group: Group, method: Method, start: int | None, loader: Loader | None = None) -> Loop:
    """Everything a step needs, in the state after step `start`. With None, the method is not prepared."""
    config, loader = job.config, loader or training_loader(job, group, method)
    saved: dict[str, torch.Tensor] = {}
    if start:
        _, weights, saved = checkpoints.load(job.run.checkpoints, start)
        method.load_state_dict(weights)
    elif start == 0:
        method.prepare(partial(loader.scan, purpose="preparation"))
    say(what_learns(method))
    warn_of_odd_rates(config.train)
    engine = Engine(method, config.train, saved, start or 0)
    if not config.checkpoint.activations:  # A graph would keep the memory that checkpointing frees.
        record_passes(method, group.device)
    saver = Saver(job.run, method, engine, group, config.checkpoint.keep)
    settled = min(round(max(config.train.warmup, 0.25) * config.train.steps), 5000)
    watched_from = settled if method.can_collapse else config.train.steps + 1
    images = (method.streams.get("unlabelled") or method.streams["labelled"]).size
    health = Health(method.term_names, config.class_count, images, group.ranks, watched_from)
    return Loop(job, group, method, engine, loader, saver, health)
