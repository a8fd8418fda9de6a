"""One step of SimGCD or Taxo-GCD."""

import numpy as np
import torch

from ...data.ids import Ids
from ...data.loading.loader import Batch, Stream
from ...data.loading.pixels import upload
from ...data.randomness import SampleRng
from ..backbones.building import Backbone
from ..method import Context, Method, Outcome, Preparation, Scan
from ..prototypes import initialise_prototypes, prototypes_cost
from ..settings import GcdSettings
from . import losses
from .network import GcdNetwork


class Gcd(Method):
    Settings, Classifier, needs_pretrained = GcdSettings, GcdNetwork, True
    settings: GcdSettings
    final: GcdNetwork

    def __init__(self, backbone: Backbone, settings: GcdSettings, context: Context) -> None:
        super().__init__(backbone, settings, context)
        self.final = GcdNetwork(backbone, settings, context.categories)
        labelled = context.batch_size if settings.labelled_only else context.batch_size // 2
        self.streams = {"labelled": Stream(labelled, ("weak", "weak"))}
        if not settings.labelled_only:
            self.streams["unlabelled"] = Stream(context.batch_size - labelled, ("weak", "weak"))
        weights = {
            "contrast": settings.contrast_weight,
            "distil": settings.distil_weight,
            "entropy": settings.distil_weight,
            "supcon": settings.supcon_weight,
            "label": settings.label_weight,
            "node": settings.node_weight * settings.has_tree_head(),
            "cut": settings.cut_weight * (settings.tree_head == "conditional"),
        }
        self._weights = {name: weight for name, weight in weights.items() if weight}
        self.term_names = list(self._weights)

    def rate_share(self, parameter: str) -> float:
        inherited = self.final.backbone.architecture.pretrained and parameter.startswith("final.backbone.")
        return self.settings.backbone_rate if inherited or parameter.startswith("final.learner.last.") else 1.0

    def stops(self, step: int, positions: Ids) -> np.ndarray:
        """Return (nodes, positions): where the random cut of each row of the global batch stops."""
        assert self.final.tree_head
        tree = self.final.tree_head.tree
        stops = np.zeros((len(tree.parents), len(positions)), bool)
        draws = SampleRng.at(positions, self.context.seed, "cut", step).table("stops", len(tree.internal) - 1)
        stops[tree.internal[1:]] = self.settings.cut_probability > draws.T
        return stops

    def forward(self, batch: Batch) -> Outcome:
        network, settings, ranks = self.final, self.settings, self.context.ranks
        totals = [rows.total for rows in batch.rows.values()]
        tokens = network.backbone.trunk(*(rows.views[view] for view in range(2) for rows in batch.rows.values()))
        teacher = losses.teacher_temperature(batch.step / self.context.steps)

        weights = network.weights()
        if settings.meta != "none":
            embedded = network.embed(tokens, weights, ranks, totals)
            weights = network.inner_step(embedded, weights, teacher, ranks, exact=settings.meta == "second_order")
        features, projections, cosines, columns, places = embedded = network.embed(tokens, weights, ranks, totals)

        own, total, _, labels, *_ = batch.rows["labelled"]
        count, everyones = len(own), ranks.gather(labels, total)
        found = network.label_free_losses(embedded, teacher, ranks)
        found["supcon"] = losses.contrast(
            projections[:, :count], columns[:, :total], places[:count], everyones, settings.supcon_temperature, ranks
        )
        found["label"] = losses.classification(cosines[:, :count], labels, ranks, total)
        if head := network.tree_head:
            positions = np.concatenate([own, total + np.array(own)])
            stops = upload(self.stops(batch.step, positions), labels.device) if "cut" in self._weights else None
            means = head.losses(features[:, :count].flatten(0, 1), labels.repeat(2), stops)
            found |= {name: mean * (count * ranks.count / total) for name, mean in means.items()}
        terms = torch.stack([weight * found[name] for name, weight in self._weights.items()])
        return Outcome(terms, features[0].detach(), cosines[0].argmax(dim=1))

    def preparation(self) -> Preparation:
        if self.settings.initialise == "random":
            return Preparation()
        return prototypes_cost(self.final.learner.prototypes, self.context, self.settings.labelled_only)

    def prepare(self, scan: Scan) -> None:
        if self.settings.initialise == "data":
            prototypes, alone = self.final.learner.prototypes, self.settings.labelled_only
            initialise_prototypes(prototypes, lambda images: self.final(images)["features"], scan, self.context, alone)
