"""A backbone under up to three levels of prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.collectives import Ranks
from ...kernels.torch_forms import affinity
from ..backbones.building import Backbone
from ..method import Categories, Classifier
from ..settings import TidaSettings
from .necks import mlp, pass_by_pass


class Network(Classifier):
    def __init__(self, backbone: Backbone, settings: TidaSettings, categories: Categories) -> None:
        super().__init__(backbone, settings, categories)
        classes = categories.classes
        ratios = {"coarse": settings.coarse, "fine": settings.fine}
        others = {level: max(2, round(ratio * classes)) for level, ratio in ratios.items() if ratio}
        self.levels, self.sizes = ["target", *others], [classes, *others.values()]
        self.last = backbone.lend_tail()
        self.necks = nn.ModuleDict(
            {level: mlp(backbone.width) if settings.level_mlp else nn.Identity() for level in others}
        )
        self.prototypes = nn.Parameter(F.normalize(torch.randn(sum(self.sizes), backbone.width), dim=1))

    def _features(self, batches: list[Tensor]) -> Tensor:
        return F.normalize(self.backbone.passes(batches))

    def embed(self, batches: list[Tensor]) -> Tensor:
        """(levels, rows of all batches, width). The necks see those rows together; their outputs are not unit."""
        features = self._features(batches)
        return torch.stack([features, *(neck(features) for neck in self.necks.values())])

    def embed_pass_by_pass(self, batches: list[Tensor], ranks: Ranks, total: int) -> Tensor:
        """As `embed`, but the necks normalise each batch alone, together with the other ranks' share of it."""
        features = self._features(batches).unflatten(0, (len(batches), -1)).transpose(0, 1).contiguous()
        levels = [features, *pass_by_pass(list(self.necks.values()), features, ranks, total)]
        return torch.stack([level.transpose(0, 1) for level in levels]).flatten(1, 2)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.embed([images])
        cosines = affinity(features, self.prototypes, self.sizes, aligned=False)
        return dict(zip(self.levels, cosines.split(self.sizes, dim=1), strict=True), features=features[0])

    def affinities(self) -> dict[str, Tensor]:
        target, *others = F.normalize(self.prototypes.detach(), dim=1).split(self.sizes)
        return {level: target @ other.T for level, other in zip(self.levels[1:], others, strict=True)}
