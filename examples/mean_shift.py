"""Contrastive mean-shift (Choi, Kang and Cho, CVPR 2024), on a pretrained ViT with cached views.

A view's feature takes one mean-shift step towards its nearest neighbours in a memory bank, and a contrastive loss pulls
the two shifted views of an image together. Labelled images add a supervised contrastive loss. Unlike in the paper,
there is no projection head, the number of categories is given, and they come from semi-supervised k-means after one
mean-shift step, so that the model can answer for new images.

    taxoscope train mean_shift.yaml --data SHARDS --run runs/cms
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from taxoscope import extend


class MeanShiftSettings(extend.CacheSettings):
    neighbours: PositiveInt = 8
    shift: float = Field(default=0.5, ge=0, le=1)  # The neighbours' share of a shifted feature.
    temperature: PositiveFloat = 0.3
    supcon_temperature: PositiveFloat = 0.07
    supcon_weight: float = Field(default=0.35, ge=0, le=1)


class NearestCentre(extend.Classifier):
    centres: Tensor

    def __init__(self, backbone: extend.Backbone, settings: MeanShiftSettings, categories: extend.Categories) -> None:
        super().__init__(backbone, settings, categories)
        self.register_buffer("centres", F.normalize(torch.randn(categories.classes, backbone.width)))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = F.normalize(self.backbone(images))  # The backbone takes cached views as it takes images.
        return {"target": features @ self.centres.T, "features": features}


class MeanShift(extend.Method):
    Settings, Classifier, needs_pretrained = MeanShiftSettings, NearestCentre, True
    final: NearestCentre
    bank: Tensor  # A feature for each training image. As a buffer, it is in every checkpoint.

    def __init__(self, backbone: extend.Backbone, settings: MeanShiftSettings, context: extend.Context) -> None:
        super().__init__(backbone, settings, context)
        self.final, self.term_names = NearestCentre(backbone, settings, context.categories), ["shifted", "supcon"]
        half = extend.Stream(context.batch_size // 2, ("weak", "weak"))
        self.streams = {"labelled": half, "unlabelled": half}
        self.ids = np.union1d(context.pools.labelled, context.pools.unlabelled)
        self.register_buffer("bank", torch.zeros(len(self.ids), backbone.width))
        self.sweep_every = max(1, len(self.ids) // context.batch_size)  # The bank is renewed once an epoch.

    def shifted(self, features: Tensor) -> Tensor:
        """The nearest row of the bank is taken to be the image itself, and is left out."""
        count = min(1 + self.settings.neighbours, len(self.bank))
        nearest = (features.detach() @ self.bank.T).topk(count).indices[..., 1:]
        return F.normalize(features.lerp(self.bank[nearest].mean(dim=-2), self.settings.shift), dim=-1)

    def forward(self, batch: extend.Batch) -> extend.Outcome:
        settings, ranks = self.settings, self.context.ranks
        labelled, unlabelled = batch.rows["labelled"], batch.rows["unlabelled"]
        views = [rows.views[view] for view in range(2) for rows in (labelled, unlabelled)]
        features = F.normalize(self.final.backbone.passes(views)).unflatten(0, (2, -1))
        known, unknown = features.split([len(labelled.own), len(unlabelled.own)], dim=1)

        # Both losses take this rank's rows, and compare them with those of all ranks.
        shifted = self.shifted(features)
        contrast = extend.info_nce(shifted, settings.temperature, ranks, [labelled.total, unlabelled.total])
        supcon = extend.supcon(known, labelled.labels, settings.supcon_temperature, ranks, labelled.total)
        terms = torch.stack([(1 - settings.supcon_weight) * contrast, settings.supcon_weight * supcon])

        watched = unknown[0].detach()
        metrics = {"shift_distance": (shifted - features).norm(dim=-1).mean()}
        return extend.Outcome(terms, watched, (watched @ self.final.centres.T).argmax(dim=1), metrics)

    @torch.no_grad()
    def sweep(self, scan: extend.Scan) -> None:
        """Each rank fills its own rows of the bank, so the sum over ranks is the whole of it."""
        bank = torch.zeros_like(self.bank)
        for ids, views in scan(self.ids, ("centre",)):
            bank[self.ids.searchsorted(ids)] = self.final(views[0])["features"]
        self.bank.copy_(self.context.ranks.sum(bank))

    def cluster(self, scan: extend.Scan) -> None:
        def embed(images: Tensor) -> Tensor:
            return self.shifted(self.final(images)["features"])

        self.sweep(scan)
        extend.initialise_prototypes(self.final.centres, embed, scan, self.context)

    def prepare(self, scan: extend.Scan) -> None:
        self.cluster(scan)

    def after_training(self, scan: extend.Scan) -> None:
        """The features have moved since `prepare`, so the categories are found again."""
        self.cluster(scan)
