"""One step of `discover`: learn the given labels, and the clustering's probabilities for the other images."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.loading.augment.views import View
from ...data.loading.loader import Batch, Stream
from ...data.loading.pixels import upload
from ..backbones.building import Backbone
from ..method import Context, Method, Outcome
from ..settings import DiscoverSettings
from .network import DiscoverNetwork

BLOCK_RATE = 0.01
USUAL_SHARPNESS = 30  # the loss curves with the square of this, so a sharper head takes smaller steps


class Discover(Method):
    Settings, Classifier = DiscoverSettings, DiscoverNetwork
    can_collapse = False  # a clustering's categories are settled, and one whose photos are all labelled wins no others
    final: DiscoverNetwork
    ranked: Tensor
    chances: Tensor
    rows: Tensor  # of those two, by image id

    def __init__(self, backbone: Backbone, settings: DiscoverSettings, context: Context) -> None:
        super().__init__(backbone, settings, context)
        assert context.guide
        # It trains on the images that the clustering saw, which leaves out junk and copies.
        seen = [np.intersect1d(ids, context.guide.ids) for ids in (self.pools.labelled, self.pools.unlabelled)]
        self.pools = pools = replace(self.pools, labelled=seen[0], unlabelled=seen[1])
        self.term_names, self.final = ["label", "survey"], DiscoverNetwork(backbone, settings, context.categories)
        self.final.start_from(context.guide)
        rows = np.zeros(len(pools.labels), np.int64)
        rows[context.guide.ids] = np.arange(len(context.guide.ids))
        self.register_buffer("rows", upload(rows, torch.device("cpu")), persistent=False)
        self.register_buffer("ranked", context.guide.ranked, persistent=False)
        self.register_buffer("chances", F.normalize(context.guide.chances.float(), p=1), persistent=False)
        view: View = "weak" if settings.finetune else "centre"
        labelled = context.batch_size // 4
        self.streams = {
            "labelled": Stream(labelled, (view,)),
            "unlabelled": Stream(context.batch_size - labelled, (view,)),
        }
        # Every image counts alike, whichever stream it is in, or the labels would distort the prior.
        self._shares = np.array([len(pools.labelled), len(pools.unlabelled)]) / len(context.guide.ids)

    def rate_share(self, parameter: str) -> float:
        share = min(1.0, (USUAL_SHARPNESS / float(self.final.sharpness)) ** 2)
        return share * (BLOCK_RATE if parameter.startswith(("final.last.", "final.backbone.")) else 1.0)

    def forward(self, batch: Batch) -> Outcome:
        network, ranks, (labelled, unlabelled) = self.final, self.context.ranks, batch.rows.values()
        whitened = network.whitened(network.centred(torch.cat([labelled.views[0], unlabelled.views[0]])))
        logits = network.logits(whitened) + network.log_prior
        own = self.rows[torch.cat([labelled.ids, unlabelled.ids])]
        surprises = -logits.log_softmax(dim=1).gather(1, self.ranked[own])
        losses = (surprises * self.chances[own]).sum(dim=1).tensor_split([count := len(labelled.ids)])
        terms = [
            loss.sum() * share * ranks.count / rows.total
            for loss, share, rows in zip(losses, self._shares.tolist(), (labelled, unlabelled), strict=True)
        ]
        return Outcome(torch.stack(terms), whitened[count:].detach(), logits[count:].argmax(dim=1))
