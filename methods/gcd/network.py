"""A frozen trunk, the parts that adapt, and the tree head, which does not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.collectives import ALONE, Ranks
from ..backbones.building import Backbone, require_no_batch_norm_from_scratch
from ..method import Categories, Classifier, Weights
from ..settings import GcdSettings
from ..tree import Tree
from . import losses
from .tree_head import TreeHead

PROJECTOR = (2048, 2048, 256)


class Embedded(NamedTuple):
    """The first three are (2, rows, ...): the two views of this rank's rows, the labelled ones first."""

    features: Tensor  # of unit length
    projections: Tensor  # of unit length
    cosines: Tensor  # with the prototypes
    columns: Tensor  # the projections of the global batch
    places: Tensor  # of this rank's rows among those


class Learner(nn.Module):
    """All that the inner step and test-time adaptation change."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.last = backbone.lend_tail()
        full_size = self.last or backbone.architecture.pretrained
        widths = PROJECTOR if full_size else [min(width, 2 * backbone.width) for width in PROJECTOR]
        first, second, third = layers = [
            nn.Linear(inputs, outputs) for inputs, outputs in zip((backbone.width, *widths), widths, strict=False)
        ]
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.projector = nn.Sequential(first, nn.GELU(), second, nn.GELU(), third)
        # The authors' are those of a default linear layer, about 0.577 long, so they turn faster than unit rows would.
        self.prototypes = nn.Linear(backbone.width, classes, bias=False).weight

    def forward(self, tokens: Tensor, project: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        h: Any = self.last(tokens) if self.last else tokens
        features = F.normalize(h)
        projections = F.normalize(self.projector(h)) if project else h[:, :0]
        return features, projections, features @ F.normalize(self.prototypes).T


class GcdNetwork(Classifier):
    adaptation_views = ("centre", "weak", "weak")

    def __init__(self, backbone: Backbone, settings: GcdSettings, categories: Categories) -> None:
        super().__init__(backbone, settings, categories)
        self.settings, (classes, known, tree) = settings, categories
        require_no_batch_norm_from_scratch(backbone)
        self.learner = Learner(backbone, classes)
        if self.learner.last:
            self.learner.last.twice_differentiable = settings.meta == "second_order"
        self.discovers = bool(settings.distil_weight or settings.label_weight)
        self.tree_head = None
        if settings.has_tree_head():
            assert tree
            self.tree_head = TreeHead(Tree(tree, known), backbone.width, settings.tree_head == "conditional")
        self.eval()

    def train(self, mode: bool = True) -> "GcdNetwork":
        """Nothing here is random or keeps statistics, so the inner step and adaptation leave the model alone."""
        return super().train(False)

    def weights(self) -> Weights:
        """The adaptable weights. A stored model's are frozen, so they are told by name."""
        frozen = {f"last.{name}" for name in self.learner.last.frozen_names()} if self.learner.last else set()
        return {name: p for name, p in self.learner.named_parameters() if name not in frozen}

    def embed(self, tokens: Tensor, weights: Weights, ranks: Ranks, totals: Sequence[int]) -> Embedded:
        """`tokens` are the trunk's output, by view, stream and row. `totals` has each stream's global rows."""
        parts = torch.func.functional_call(self.learner, weights, (tokens,))
        features, projections, cosines = (part.unflatten(0, (2, -1)) for part in parts)
        return Embedded(features, projections, cosines, *losses.gather_columns(projections, ranks, totals))

    def label_free_losses(self, embedded: Embedded, teacher: float, ranks: Ranks) -> dict[str, Tensor]:
        _, projections, cosines, columns, places = embedded
        images, temperature = torch.arange(columns.shape[1], device=places.device), self.settings.contrast_temperature
        return {
            "contrast": losses.contrast(projections, columns, places, images, temperature, ranks),
            "distil": losses.distillation(cosines, teacher, ranks, len(images)),
            "entropy": self.settings.entropy_weight * losses.entropy_gap(cosines, ranks, len(images)),
        }

    def inner_step(self, embedded: Embedded, weights: Weights, teacher: float, ranks: Ranks, exact: bool) -> Weights:
        """One step down the label-free loss (Eqs. 8 and 9). With `exact`, gradients pass through its gradient."""
        found, share = self.label_free_losses(embedded, teacher, ranks), self.settings.inner_contrast
        loss = share * found["contrast"] + (1 - share) * found["entropy"]
        distilling = losses.distillation_gradient(embedded.cosines, teacher, ranks, embedded.columns.shape[1])
        pulls = [torch.ones_like(loss), (1 - share) * distilling]
        gradients = torch.autograd.grad([loss, embedded.cosines], list(weights.values()), pulls, create_graph=exact)
        if ranks.count > 1:
            flat = ranks.mean(torch.cat([gradient.flatten() for gradient in gradients]))
            gradients = flat.split([gradient.numel() for gradient in gradients])
        return {
            name: torch.add(weight, gradient.view_as(weight), alpha=-self.settings.inner_lr)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }

    def _score(self, inputs: Tensor, weights: Weights) -> dict[str, Tensor]:
        features, _, cosines = torch.func.functional_call(self.learner, weights, (self.backbone.trunk(inputs), False))
        scores = {"target": cosines, "features": features}
        return scores | ({"nodes": self.tree_head.probabilities(self.tree_head(features)).T} if self.tree_head else {})

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self._score(images, {})

    def adapted(self, views: Tensor, weights: Weights | None) -> tuple[dict[str, Tensor], Weights]:
        rows = views.shape[1]
        with torch.enable_grad():
            start = {name: weight.detach().requires_grad_() for name, weight in (weights or self.weights()).items()}
            embedded = self.embed(self.backbone.trunk(views[1:].flatten(0, 1)), start, ALONE, [rows])
            stepped = self.inner_step(embedded, start, losses.TEACHER_END, ALONE, exact=False)
        stepped = {name: weight.detach() for name, weight in stepped.items()}
        return self._score(views[0], stepped), stepped
