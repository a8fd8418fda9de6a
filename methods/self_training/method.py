"""Self-training: guess the category of each unlabelled image once, and then learn the labels and the guesses."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.ids import Ids
from ...data.loading.loader import Batch, Stream
from ...data.loading.pixels import upload
from ...data.randomness import SampleRng
from ...data.split import Pools
from ...kernels.kmeans import Plan
from ...kernels.neighbours import Index, nearest
from ..backbones.building import Backbone
from ..clustering.graph import sums_by
from ..method import Context, Method, Outcome, Preparation, Scan
from ..prototypes import own_features
from .guesses import VOTERS, Guesser
from .network import SHARPNESS, SelfTrainingNetwork
from .proposals import NEIGHBOURS, propose, whitening
from .settings import SelfTrainingSettings

REFERENCE_IMAGES, REFERENCE_PER_CLASS = 100_000, 50  # the reference sample has the larger of the two
_QUERIES = 2048  # images that wait to be searched for together


def reference_sample(pools: Pools, classes: int, seed: int) -> Ids:
    """Return the sorted images that all others are compared with, so that the work grows as the images do.

    They are the same share of both pools, with a label of every class.
    """
    ids = np.union1d(pools.labelled, pools.unlabelled)
    share = max(REFERENCE_IMAGES, REFERENCE_PER_CLASS * classes) / len(ids)
    firsts = pools.labelled[np.unique(pools.labels[pools.labelled], return_index=True)[1]]
    drawn = ids[SampleRng.at(ids, seed, "self-training").uniform("kept") < share]
    return np.unique(np.concatenate([drawn, firsts, pools.unlabelled[:1]]))


class SelfTraining(Method):
    Settings, Classifier, needs_pretrained = SelfTrainingSettings, SelfTrainingNetwork, True
    settings: SelfTrainingSettings
    final: SelfTrainingNetwork
    guesses: Tensor  # by image id: its label, or else its likeliest category
    chances: Tensor  # how likely that is

    def __init__(self, backbone: Backbone, settings: SelfTrainingSettings, context: Context) -> None:
        super().__init__(backbone, settings, context)
        self.final = SelfTrainingNetwork(backbone, settings, context.categories)
        labelled = context.batch_size // 2
        self.streams = {
            "labelled": Stream(labelled, ("weak",)),
            "unlabelled": Stream(context.batch_size - labelled, ("weak",)),
        }
        self.term_names = ["label", "guess"]
        self.register_buffer("guesses", upload(self.pools.labels.clip(0), torch.device("cpu")))
        self.register_buffer("chances", torch.ones(len(self.guesses)))

    def rate_share(self, parameter: str) -> float:
        return self.settings.backbone_rate if parameter.startswith(("final.last.", "final.backbone.")) else 1.0

    def forward(self, batch: Batch) -> Outcome:
        """The logits are adjusted by the categories' sizes (Menon et al., 2021), so rare ones are not neglected."""
        network, ranks, (labelled, unlabelled) = self.final, self.context.ranks, batch.rows.values()
        features = network.embed(labelled.views[0], unlabelled.views[0])
        logits, ids = network.logits(features), torch.cat([labelled.ids, unlabelled.ids])
        losses = F.cross_entropy(logits + network.sizes.log(), self.guesses[ids], reduction="none") * self.chances[ids]
        parts = zip(losses.tensor_split([count := len(labelled.ids)]), (labelled, unlabelled), strict=True)
        terms = torch.stack([part.sum() * ranks.count / rows.total / 2 for part, rows in parts])
        return Outcome(terms, features[count:].detach(), logits[count:].argmax(dim=1))

    def _set(self, buffer: Tensor, value: Tensor) -> None:
        """Give every rank the first rank's value, since hosts may round differently."""
        ranks = self.context.ranks
        buffer.copy_(ranks.sum(value.to(buffer) * (ranks.index == 0)))

    def _labels(self, ids: Ids) -> Tensor:
        return upload(self.pools.labels[ids], self.chances.device)

    def _whitened(self, ids: Ids, scan: Scan) -> Tensor:
        """Fit the network's centre and whitening to these images, and return their features after it."""
        network, context = self.final, self.context
        features = context.ranks.gather(own_features(ids, network.embed, scan, context, network.centre), len(ids))
        self._set(network.centre, features.mean(dim=0))
        self._set(network.whitening, whitening(features.sub_(network.centre), self._labels(ids)))
        rows = features @ network.whitening
        return F.normalize(rows, out=rows)

    def _streamed(self, ids: Ids, scan: Scan) -> Iterator[tuple[Ids, Tensor]]:
        """Yield this rank's share of `ids` with their features, a few thousand at a time."""
        chunks, features = list[Ids](), list[Tensor]()
        for chunk, views in scan(ids, ("centre",)):
            chunks.append(chunk)
            features.append(self.final.embed(views[0]))
            if len(chunks) * len(chunk) >= _QUERIES:
                yield np.concatenate(chunks), torch.cat(features)
                chunks, features = [], []
        if chunks:
            yield np.concatenate(chunks), torch.cat(features)

    def preparation(self) -> Preparation:
        pools, classes = self.pools, self.context.classes
        images, sampled = (
            len(pools.labelled) + len(pools.unlabelled),
            len(reference_sample(pools, classes, self.context.seed)),
        )
        free = sampled * len(pools.unlabelled) // images
        clustering = Plan(free, max(1, classes - len(pools.known)), merging=True).cells
        cosines = (images + free) * (sampled + classes) + clustering
        return Preparation(images, cosines, 4 * sampled * self.final.centre.nbytes)

    @torch.no_grad()
    def prepare(self, scan: Scan) -> None:
        """Propose the categories within the reference sample, and then guess the category of every training image."""
        network, pools, ranks = self.final, self.pools, self.context.ranks
        classes, seed = self.context.classes, self.context.seed
        sampled = reference_sample(pools, classes, seed)
        rows, labels = self._whitened(sampled, scan), self._labels(sampled)
        neighbours = nearest(rows, NEIGHBOURS, ranks)
        means = F.normalize(sums_by(labels[labels >= 0], rows[labels >= 0], network.known))
        centres, sizes = propose(rows, labels, neighbours, means, classes - network.known, seed, ranks)
        guesser = Guesser(SHARPNESS * centres, (sizes + 1).log()).with_voters(rows, labels, neighbours, ranks)

        # Each rank fills in its own images, so the sum over ranks is everyone's.
        guesses, chances, sums = (
            torch.zeros_like(self.guesses),
            torch.zeros_like(self.chances),
            torch.zeros_like(centres),
        )

        def note(ids: Ids, features: Tensor, near: Tensor) -> None:
            found, places = guesser.guess(features, self._labels(ids), near), upload(ids, guesses.device)
            guesses[places], chances[places] = found
            sums.index_add_(0, found.choices, features * found.chances[:, None])

        own, index = ranks.share(len(sampled)), Index(rows)
        note(sampled[own], rows[own], neighbours[own])
        for ids, features in self._streamed(np.setdiff1d(np.union1d(pools.labelled, pools.unlabelled), sampled), scan):
            note(ids, features, index.search(features, VOTERS))
        self.guesses.copy_(ranks.sum(guesses))
        self.chances.copy_(ranks.sum(chances))
        self._set(network.prototypes, centres)
        self._set(network.sizes, sums_by(self.guesses, self.chances[:, None], classes)[:, 0] + 1)
        self._set(network.means, F.normalize(ranks.sum(sums) + 1e-3 * centres))
