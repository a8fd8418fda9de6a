"""The end of a run: name and place its categories, and store its model and results."""

from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from ..data.loading.loader import Loader
from ..data.sources.tables import write_table
from ..evaluation.scoring import Evaluation, evaluate
from ..inference.naming import learned_taxonomy, novel_names
from ..inference.self_check import estimate_results
from ..inference.stored import Description, save_model
from ..methods.method import Classifier
from ..records.publishing import publishing
from ..storage import replacing, write_json
from .job import Job
from .ranks.group import Group


class Model(NamedTuple):
    """A job's classifier on one rank, trained or not."""

    job: Job
    group: Group
    classifier: Classifier
    loader: Loader

    def share_buffers(self) -> None:
        """Batch-norm statistics drift apart between ranks. The first rank's are the ones used and saved."""
        if self.group.ranks.count > 1:
            for buffer in self.classifier.buffers():
                dist.broadcast(buffer, src=0)

    def score(self, step: int, parents: list[str] | None = None) -> Evaluation:
        if step:
            self.share_buffers()
        job, group, classifier, loader = self
        modes = {module: module.training for module in classifier.modules()}  # a method may be training this one
        evaluation = evaluate(classifier.eval(), loader, job.split, group.ranks, step, parents=parents)
        for module, training in modes.items():
            module.training = training
        if group.first:
            scores = {name: value for name, value in evaluation.results.items() if isinstance(value, float)}
            job.run.log({"step": step, **scores})
        return evaluation


def describe(model: Model) -> Description:
    """The model, as far as it is known before training."""
    config, pools, backbone = model.job.config, model.job.split.pools, model.classifier.backbone
    return Description(
        architecture=backbone.architecture,
        tail_blocks=backbone.tail_blocks,
        method=config.method,
        classes=config.class_count,
        known=list(pools.known),
        decoded_side=model.loader.side,
        augment=config.augment,
        batch_size=config.train.batch_size,
        bfloat16=backbone.mixed_precision,
        levels=model.job.shards.manifest.levels,
        tree=pools.tree.edges if pools.tree else None,
    )


def _with_categories(model: Model, novel: list[str] | None, parents: list[str] | None) -> Description:
    """`parents` are those of the new categories in a given tree. Without one, the model's levels make the tree."""
    job, known = model.job, model.job.split.pools.known
    taken = {*known, *(job.split.tree.names if job.split.tree else ())}
    novel = novel or novel_names(job.config.class_count - len(known), taken)
    if job.split.tree and not known:  # nothing shows where in the tree they belong
        taxonomy = [*job.split.tree.edges, *((job.split.tree.names[0], name) for name in novel)]
    elif parents is None or job.split.pools.tree is None:
        taxonomy = learned_taxonomy([*known, *novel], model.classifier.affinities())
    else:  # hidden classes' leaves are left out, and whatever else was given stays
        given = (
            job.split.pools.tree.edges
            if job.split.drawn
            else job.shards.manifest.taxonomy or job.split.pools.tree.edges
        )
        taxonomy = [*given, *zip(parents, novel, strict=True)]
    return describe(model).model_copy(update={"categories": [*known, *novel], "taxonomy": taxonomy})


def store_model(
    model: Model,
    novel: list[str] | None = None,
    parents: list[str] | None = None,
    quality_limits: dict[str, float] | None = None,
) -> tuple[Description, dict[str, Any]]:
    """Score and store the model, and return its description and the results.

    By default the `novel` categories are numbered, and their images choose their `parents` in a given tree.
    """
    job, run, classifier = model.job, model.job.run, model.classifier
    scores, tallies, parents = model.score(job.config.train.steps, parents)
    description = _with_categories(model, novel, parents).model_copy(update={"quality_limits": quality_limits})
    results: dict[str, Any] = scores | estimate_results(job.estimate)
    if model.group.first:
        save_model(run.model_file, classifier, description)
        with replacing(run.tallies_file) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **tallies)
        with publishing(run.taxonomy_file) as scratch:
            write_table(scratch, ("parent", "child"), description.taxonomy)
    return description, results


def mark_finished(model: Model, results: dict[str, Any]) -> None:
    """Nothing may be written after this."""
    if model.group.first:
        write_json(model.job.run.results_file, results)
