"""A backbone, a whitening, and a prototype for each category."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.building import Backbone, require_no_batch_norm_from_scratch
from ..method import TEMPERATURE, Categories, Classifier, Weights
from .settings import SelfTrainingSettings
from .stream import StreamMixture

SHARPNESS = 30  # turns cosines into logits


class SelfTrainingNetwork(Classifier):
    adaptation_views = ("centre",)
    centre: Tensor
    whitening: Tensor
    means: Tensor  # of each category's training images, at unit length
    sizes: Tensor  # how many those are

    def __init__(self, backbone: Backbone, settings: SelfTrainingSettings, categories: Categories) -> None:
        super().__init__(backbone, settings, categories)
        require_no_batch_norm_from_scratch(backbone)
        self.last, self.known, self.settings = backbone.lend_tail(), len(categories.known), settings
        self.prototypes = nn.Parameter(F.normalize(torch.randn(categories.classes, backbone.width)))
        self.register_buffer("centre", torch.zeros(backbone.width))
        self.register_buffer("whitening", torch.eye(backbone.width))
        self.register_buffer("means", self.prototypes.detach().clone())
        self.register_buffer("sizes", torch.ones(categories.classes))
        self.eval()

    def train(self, mode: bool = True) -> "SelfTrainingNetwork":
        """The whitening is fitted once, so nothing before it may be random or keep statistics."""
        return super().train(False)

    def embed(self, *batches: Tensor) -> Tensor:
        """Return the whitened features of images, or of the trunk's cached output for them."""
        return F.normalize((F.normalize(self.backbone.passes(list(batches))) - self.centre) @ self.whitening)

    def logits(self, features: Tensor) -> Tensor:
        """As if all categories were equally common."""
        return SHARPNESS * features @ self.prototypes.T

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """A prototype that was learned from few images lies further from new ones, which the bonuses make up for."""
        features = self.embed(images)
        novel = torch.arange(len(self.prototypes), device=features.device) >= self.known
        bonus = self.settings.novel_bonus * novel - self.settings.rare_bonus * self.sizes.log()
        return {"target": TEMPERATURE * (self.logits(features) + SHARPNESS * bonus), "features": features}

    def adapted(self, views: Tensor, weights: Weights | None) -> tuple[dict[str, Tensor], Weights]:
        """Refit the categories to the batch, and to what `weights` remember of earlier ones."""
        features = self.embed(views[0])
        stream = StreamMixture(self.prototypes.detach().cpu(), self.means.cpu(), self.sizes.cpu(), self.known)
        state = stream.refit(features.cpu(), weights)
        logits = stream.logits(features.cpu(), state).to(features.device)
        return {"target": TEMPERATURE * logits, "features": features}, state
