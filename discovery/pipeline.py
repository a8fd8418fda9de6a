"""A rank's work in a round of `discover`: embed the photos, cluster them, fine-tune if asked, and write the answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..data.ids import UNLABELLED
from ..data.loading.loader import Loader
from ..errors import Stopped
from ..inference.assigning import Assigned, guess_all
from ..inference.stored import Description
from ..methods.backbones.building import Backbone
from ..methods.discover.network import DiscoverNetwork, discovery_backbone
from ..methods.method import Categories
from ..methods.settings import DiscoverSettings
from ..records.round_files import Inputs, ModelAnswers
from ..records.rounds import DiscoveryRun
from ..trainer.device.hardware import use_bfloat16
from ..trainer.finishing import Model, mark_finished, store_model
from ..trainer.inputs import fill_together, make_loader
from ..trainer.job import Job
from ..trainer.opening import opened, record_launch
from ..trainer.ranks.group import Group
from ..trainer.tracking.process import tracked
from .annotations.events import Event, append_events
from .clustering import clustered
from .features import feature_cache
from .findings import Findings
from .reporting import write_outputs
from .scanning import scan_shards
from .sharing import keep_backbone, kept_backbone
from .suggestions.encoder import Encoder
from .suggestions.suggesting import FoundCategories, Suggestions, suggest

ToldToStop = Callable[[], bool]


def _inputs(job: Job, run: DiscoveryRun) -> Inputs:
    """Under `taxoscope train`, nothing has scanned the shards yet."""
    if not run.inputs_file.exists():
        scan = scan_shards(job.shards)
        Inputs.of_shards(job.shards, 1, scan.contents, scan.labels or []).save(run.inputs_file)
    return Inputs.load(run.inputs_file)


def _embedded(job: Job, run: DiscoveryRun, group: Group, told_to_stop: ToldToStop) -> tuple[Backbone, Loader]:
    """Return the frozen backbone, and a loader of every image's features."""
    config, loader = job.config, make_loader(job, group.device, group.ranks)
    assert isinstance(config.method, DiscoverSettings)
    kept = (
        None
        if config.method.finetune
        else kept_backbone(run, config, use_bfloat16(config.train.precision, group.device))
    )
    backbone, name = kept or (discovery_backbone(config.model, config.method.finetune), None)
    cache = feature_cache(loader, backbone, config.train.precision, name)
    loader.cached = fill_together(cache, [(np.arange(len(job.shards.index)), 1)], group, told_to_stop)
    return backbone, loader


@contextmanager
def _untrained(job: Job, group: Group, backbone: Backbone, loader: Loader, told_to_stop: ToldToStop) -> Iterator[Model]:
    """Yield the clustering's own head as the model. MLflow follows the run until the block ends."""
    config, pools = job.config, job.split.pools
    assert job.guide and isinstance(config.method, DiscoverSettings)
    torch.default_generator.manual_seed(config.seed)  # This fixes the layer that only training would use.
    network = DiscoverNetwork(backbone, config.method, Categories(config.class_count, pools.known, pools.tree))
    network.start_from(job.guide)
    model = Model(job, group, network.to(group.device), loader)
    group.control.on_first(lambda: record_launch(model, "torch", 0))
    if any(group.control.exchange(told_to_stop())):
        raise Stopped("Stopped after the clustering, which is kept. The same command resumes.")
    with tracked(job.run, config.tracking, enabled=group.first):
        yield model


def _suggested(
    job: Job, inputs: Inputs | None, findings: Findings, group: Group, told_to_stop: ToldToStop
) -> Suggestions:
    if not (inputs and inputs.candidates and findings.memory):
        return Suggestions([], [], [])
    assert isinstance(job.config.method, DiscoverSettings)
    pools, ids = job.split.pools, findings.ids[findings.counted]
    names, model = [*pools.known, *findings.names.tolist()], (findings.head, findings.memory)
    found = FoundCategories(names, len(pools.known), job.shards, ids, *model, pools.tree, findings.hierarchy.ancestry)
    parents = {child: parent for parent, child in job.shards.manifest.taxonomy or ()} if not job.split.drawn else {}
    candidates = {name: parent or parents.get(name, "") for name, parent in inputs.candidates.items()}
    # Nothing may hang under a class, even if the list has kinds of that class.
    candidates |= {name: "" for name, parent in candidates.items() if parent in pools.known}
    return suggest(Encoder(job.config.method.text_model, group.device, told_to_stop), found, candidates)


def _placed_by_text(findings: Findings, parents: list[str], ancestry: list[list[float]]) -> Findings:
    known = findings.hierarchy.ancestry[: len(findings.hierarchy.ancestry) - len(parents)]
    hierarchy = findings.hierarchy._replace(ancestry=torch.cat([known, torch.tensor(ancestry)]))
    return findings._replace(parents=np.array(parents, str), hierarchy=hierarchy)


def _answers(
    job: Job, inputs: Inputs, findings: Findings, description: Description, assigned: Assigned
) -> ModelAnswers:
    """Of a photo that a person has labelled, the answer from before that label stays, in case it is undone."""
    names, pools, answers = description.categories, job.split.pools, assigned.answers
    numbers = {name: number for number, name in enumerate(names)}
    category, confidence = answers.category.copy(), answers.confidence.copy()
    for image, before in enumerate(inputs.before):
        if before and before[0] in numbers and inputs.labels[image] not in ("", inputs.own[image]):
            category[image], confidence[image] = numbers[before[0]], before[1]
    placed = np.full(len(names), np.nan)
    for new, parent in enumerate(findings.parents.tolist(), len(pools.known)) if pools.tree else ():
        placed[new] = findings.hierarchy.ancestry[new, pools.tree.index[parent]] if pools.tree else np.nan
    doubts = findings.doubts[~np.isin(findings.doubts[:, 0], list(inputs.anchors))]
    return ModelAnswers(
        ids=np.array([inputs.ids.get(name, name) for name in names]),
        names=np.array(names),
        placed=placed,
        edges=np.array(description.taxonomy),
        hidden=(job.shards.index["label"] != UNLABELLED) & (pools.labels == UNLABELLED),
        category=category,
        confidence=confidence,
        node=answers.node,
        unfamiliar=answers.unfamiliar,
        quality=findings.faults.quality,
        copy_of=findings.faults.copy_of,
        ranked=assigned.ranked,
        chances=assigned.chances,
        doubts=doubts[(-doubts[:, 2]).argsort(kind="stable")],
        knows_labels=np.array(True),
    )


def run_round(job: Job, group: Group, told_to_stop: ToldToStop) -> None:
    run = DiscoveryRun(job.run.folder)
    with opened(job, group) as start:
        inputs = _inputs(job, run) if group.first else None
        backbone, loader = _embedded(job, run, group, told_to_stop)
        findings = clustered(job, run, group, loader)
        suggestions, homes, ancestry = group.control.on_first(
            partial(_suggested, job, inputs, findings, group, told_to_stop)
        )
        findings = _placed_by_text(findings, homes, ancestry) if homes else findings
        classes = job.config.classes if isinstance(job.config.classes, int) else findings.estimate["classes"]
        config = job.config.model_copy(update={"classes": max(classes, job.config.method.fewest_classes)})
        job = job._replace(config=config, estimate=findings.estimate, guide=findings.guide())
        if config.train.steps:
            from ..trainer.training import trained  # This imports DeepSpeed, which takes seconds.

            making = trained(job, group, start, told_to_stop)
        else:
            making = _untrained(job, group, backbone, loader, told_to_stop)
        with making as model:
            if model.loader.cached:
                model = model._replace(loader=replace(model.loader, cached=loader.cached))
            parents = findings.parents.tolist() if job.split.tree else None
            description, results = store_model(model, findings.names.tolist(), parents, findings.limits)
            assigned = guess_all(model.classifier, description, model.loader, group.ranks, findings.faults)
            if inputs:
                if run.mark_file.exists():  # It is a round of `discover`, which may be followed by more.
                    cache = model.loader.cached
                    keep_backbone(run, config, model.classifier.backbone, cache.name if cache else None)
                answers = _answers(job, inputs, findings, description, assigned)
                answers._replace(suggestions=np.array(suggestions, str).reshape(-1, 4)).save(run.answers_file)
                append_events(
                    run.log_file, [Event(origin="round", round=inputs.round, categories=answers.ids.tolist())]
                )
                write_outputs(run, job, description, assigned, results)
            mark_finished(model, results)
