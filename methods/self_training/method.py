"""Self-training: guess the category of each unlabelled image once, and then learn the labels and the guesses."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.loading.loader import Batch, Stream
from ...data.loading.pixels import upload
from ...data.randomness import SampleRng
from ...data.split import Pools
from ...kernels.neighbours import nearest
from ..backbones.building import Backbone
from ..method import Context, Method, Outcome, Scan
from ..survey.metric import sums_by
from .network import SHARPNESS, SelfTrainingNetwork
from .proposals import propose, whitening
from .settings import SelfTrainingSettings

MOST_IMAGES = 150_000  # whose features are compared with each other
VOTERS, VOTING_ROUNDS = 10, 3
_CELLS = 2**24  # of one block of logits


def _sample(pools: Pools, seed: int) -> Pools:
    """The same share of both pools, and a label of every class."""
    share = MOST_IMAGES / (len(pools.labelled) + len(pools.unlabelled))
    labelled, unlabelled = (
        ids[SampleRng.at(ids, seed, "self-training").uniform("kept") < share]
        for ids in (pools.labelled, pools.unlabelled)
    )
    firsts = pools.labelled[np.unique(pools.labels[pools.labelled], return_index=True)[1]]
    return replace(
        pools, labelled=np.union1d(labelled, firsts), unlabelled=np.union1d(unlabelled, pools.unlabelled[:1])
    )


def guess(rows: Tensor, labels: Tensor, weights: Tensor, log_prior: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's category and its probability, by a linear classifier and the votes of the row's neighbours."""
    neighbours, size = nearest(rows, VOTERS), _CELLS // len(weights) + 1
    choices, chances = labels, torch.ones(len(rows))
    for voting in range(1 + VOTING_ROUNDS):
        found = []
        for part, voters in zip(rows.split(size), neighbours.split(size), strict=True):
            logits = torch.addmm(log_prior, part, weights.T)
            if voting:
                votes = torch.zeros_like(logits).scatter_add_(1, choices[voters], chances[voters])
                logits += (votes + 0.1).log()
            found.append(logits.softmax(dim=1).max(dim=1))
        chances, choices = map(torch.cat, zip(*found, strict=True))
        chances, choices = chances.masked_fill(labels >= 0, 1), torch.where(labels < 0, choices, labels)
    return choices, chances


class SelfTraining(Method):
    Settings, Classifier, needs_pretrained = SelfTrainingSettings, SelfTrainingNetwork, True
    settings: SelfTrainingSettings
    final: SelfTrainingNetwork
    guesses: Tensor  # by image id: its label, or else its likeliest category
    chances: Tensor  # how likely that is

    def __init__(self, backbone: Backbone, settings: SelfTrainingSettings, context: Context) -> None:
        super().__init__(backbone, settings, context)
        self.final = SelfTrainingNetwork(backbone, settings, context.categories)
        self.pools, labelled = _sample(context.pools, context.seed), context.batch_size // 2
        self.streams = {
            "labelled": Stream(labelled, ("weak",)),
            "unlabelled": Stream(context.batch_size - labelled, ("weak",)),
        }
        self.term_names = ["label", "guess"]
        self.register_buffer("guesses", upload(self.pools.labels.clip(0), torch.device("cpu")))
        self.register_buffer("chances", torch.ones(len(self.guesses)))
        self._ids = np.union1d(self.pools.labelled, self.pools.unlabelled)

    def rate_share(self, parameter: str) -> float:
        return self.settings.backbone_rate if parameter.startswith("final.last.") else 1.0

    def forward(self, batch: Batch) -> Outcome:
        """The logits are adjusted by the categories' sizes (Menon et al., 2021), so rare ones are not neglected."""
        network, ranks, (labelled, unlabelled) = self.final, self.context.ranks, batch.rows.values()
        features = network.embed(torch.cat([labelled.views[0], unlabelled.views[0]]))
        logits, ids = network.logits(features), torch.cat([labelled.ids, unlabelled.ids])
        losses = F.cross_entropy(logits + network.sizes.log(), self.guesses[ids], reduction="none") * self.chances[ids]
        parts = zip(losses.tensor_split([count := len(labelled.ids)]), (labelled, unlabelled), strict=True)
        terms = torch.stack([part.sum() * ranks.count / rows.total / 2 for part, rows in parts])
        seen = [ranks.gather(x[count:].detach(), unlabelled.total) for x in (features, logits.argmax(dim=1))]
        return Outcome(terms, *seen)

    def _embedded(self, scan: Scan) -> tuple[Tensor, Tensor]:
        """The training images' features and labels, on the CPU."""
        found = self.chances.new_zeros(len(self._ids), len(self.final.centre))
        for chunk, views in scan(self._ids, ("centre",)):
            found[upload(self._ids.searchsorted(chunk), found.device)] = self.final.embed(views[0])
        return self.context.ranks.sum(found).cpu(), torch.from_numpy(self.pools.labels[self._ids])

    def _set(self, buffer: Tensor, value: Tensor) -> None:
        """To the first rank's value, since hosts may round differently."""
        ranks = self.context.ranks
        buffer.copy_(ranks.sum(value.to(buffer) * (ranks.index == 0)))

    @torch.no_grad()
    def prepare(self, scan: Scan) -> None:
        network, (features, labels) = self.final, self._embedded(scan)
        self._set(network.centre, centre := features.mean(dim=0))
        self._set(network.whitening, whiten := whitening(features - centre, labels))
        rows = F.normalize((features - centre) @ whiten)
        means = F.normalize(sums_by(labels[labels >= 0], rows[labels >= 0], network.known))
        centres, sizes = propose(rows, labels, means, self.context.classes - network.known, self.context.seed)
        choices, chances = guess(rows, labels, SHARPNESS * centres, (sizes + 1).log())
        places = (torch.from_numpy(self._ids),)
        self._set(self.guesses, self.guesses.cpu().index_put(places, choices))
        self._set(self.chances, self.chances.cpu().index_put(places, chances))
        self._set(network.prototypes, centres)
        self._set(network.sizes, sums_by(choices, chances[:, None], len(centres))[:, 0] + 1)
        self._set(network.means, F.normalize(sums_by(choices, rows * chances[:, None], len(centres)) + 1e-3 * centres))
