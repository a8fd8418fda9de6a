"""One step of TIDA, its averaged weights and its per-image temperatures."""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ...console import warn
from ...data.loading.augment.views import View
from ...data.loading.loader import Batch, Stream
from ...data.loading.pixels import upload
from ..backbones.building import Backbone
from ..method import Context, Method, Outcome, Preparation, Scan
from ..prototypes import initialise_prototypes, prototypes_cost
from ..settings import TidaSettings
from .heads import Heads
from .network import Network
from .targets import draw_mixing, mix

# An estimated prior: shares of the run before it starts and that it remembers, and the share kept uniform.
PRIOR_FROM, PRIOR_MEMORY, PRIOR_FLOOR = 0.05, 0.08, 0.05


class Tida(Method):
    Settings, Classifier = TidaSettings, Network
    settings: TidaSettings
    final: Network
    temperatures: Tensor  # by image id
    label_counts: Tensor  # by prototype
    log_prior: Tensor
    term_weights: Tensor  # (terms, weak or strong rows, losses of a row)

    def __init__(self, backbone: Backbone, settings: TidaSettings, context: Context) -> None:
        super().__init__(backbone, settings, context)
        self.sweep_every, self.sweep_views = settings.sweep_every, settings.sweep_views
        self.live = Network(backbone, settings, context.categories)
        self.final = copy.deepcopy(self.live).requires_grad_(False).eval()
        pools, sizes = context.pools, self.live.sizes
        self.heads = Heads(settings, sizes, len(pools.known), context.operators, context.ranks)
        strong: tuple[View, ...] = ("strong",) if settings.strong_weight else ()
        self.streams = {
            "labelled": Stream(context.batch_size, ("weak",), lookahead=1),
            "unlabelled": Stream(context.batch_size, ("weak", "weak", *strong), lookahead=1),
        }
        if context.batch_size < max(sizes):
            warn(
                f"train.batch_size={context.batch_size} is smaller than the {max(sizes)} prototypes of the largest "
                "level, so Sinkhorn cannot give each one an image. Expect lower accuracy."
            )

        counts = np.zeros(sum(sizes))
        if settings.prior == "depleted":  # by the mean: a large class has many labels, and many other images too
            counts[: len(pools.known)] = len(pools.labelled) / len(pools.known)
        self._images = len(pools.unlabelled) + round(counts.sum())
        self.register_buffer("temperatures", torch.full((len(pools.labels),), settings.temperature))
        self.register_buffer("label_counts", torch.tensor(counts, dtype=torch.float32), persistent=False)
        log_prior = self.heads.log_prior(self.label_counts, self._images).contiguous()
        self.register_buffer("log_prior", log_prior, persistent=settings.prior == "estimated")
        self.register_buffer("term_weights", self._weigh_terms(), persistent=False)

    def _weigh_terms(self) -> Tensor:
        """Name the terms, and say how each is made from the summed losses of the weak and the strong rows."""
        levels, settings = self.live.levels, self.settings
        terms = {f"discovery_{level}": (0, place, 1 / 3) for place, level in enumerate(levels)}
        for place, level in enumerate(levels[1:], len(levels)):
            if getattr(settings, f"align_{level}"):
                terms[f"alignment_{level}"] = (0, place, 1 / 3)
        if settings.strong_weight:
            terms |= {f"strong_{level}": (1, place, settings.strong_weight) for place, level in enumerate(levels)}
        self.term_names = list(terms)
        weights = torch.zeros(len(terms), 2, len(levels) + (len(levels) - 1) * self.heads.aligned)
        for term, (rows, place, weight) in enumerate(terms.values()):
            weights[term, rows, place] = weight * self.context.ranks.count / self.context.batch_size
        return weights

    def _estimate_prior(self, cosines: Tensor, step: int) -> None:
        """Move the target level's prior towards the share of images that each category wins without Sinkhorn."""
        classes, steps = self.context.classes, self.context.steps
        if step >= PRIOR_FROM * steps:
            wins = (cosines / self.settings.sinkhorn_epsilon).softmax(dim=2).sum(dim=(0, 1))
            wins = self.context.ranks.sum(wins) / (2 * self.context.batch_size)
            expected = self._images * ((1 - PRIOR_FLOOR) * wins + PRIOR_FLOOR / classes)
            prior = self.log_prior[:, :classes]
            prior.copy_(prior.exp().lerp_(expected, min(1.0, 1 / (PRIOR_MEMORY * steps))).log())

    def _embed(self, passes: list[Tensor], total: int) -> Tensor:
        """Return this rank's features, as (levels, rows of all passes, width)."""
        if self.settings.normalises_each_pass():
            return self.live.embed_pass_by_pass(passes, self.context.ranks, total)
        return self.live.embed(passes)

    def forward(self, batch: Batch) -> Outcome:
        labelled, unlabelled = batch.rows["labelled"], batch.rows["unlabelled"]
        own, total, device = labelled.own, labelled.total, labelled.ids.device
        count = len(own)
        weak = torch.cat([labelled.views, unlabelled.views[:2]]).to(self.live.prototypes.dtype)  # a cache holds halves

        with torch.no_grad():
            unmixed = self._embed(list(weak[:, :count]), total).unflatten(1, (3, count))
            cosines = self.heads.cosines(unmixed, self.live.prototypes)
            log_prior = self.log_prior
            if self.settings.imbalance > 1:
                log_prior = self.heads.log_prior(self.label_counts, self._images, cosines[1:])
            table = self.heads.targets(cosines, log_prior, labelled.labels)
            choices = cosines[1, :, : self.context.classes].argmax(dim=1)
            if self.settings.prior == "estimated":
                self._estimate_prior(cosines[1:, :, : self.context.classes], batch.step)
            del cosines

        mixing = draw_mixing(self.context.seed, batch.step, own, self.settings.mixup)
        rows = upload(mixing.rows[:, : (1 + len(unlabelled.views)) * count], device)
        mixed = mix(weak.flatten(0, 1), rows[:, : 3 * count], mixing.weight)
        if self.live.last and self.live.backbone.is_trunk_output(mixed):
            mixed = self.live.last.after_mixup(mixed)
        features = self._embed([*mixed.split(count), *unlabelled.views[2:, :count]], total)
        temperatures = self.temperatures[torch.cat([labelled.ids, unlabelled.ids.repeat(3)])]
        losses = self.heads.losses(features, self.live.prototypes, table, temperatures, rows, mixing.weight)
        sums = torch.stack([part.sum(dim=0) for part in losses.tensor_split([3 * count])])
        # `where`, because 0 times NaN would put one term's NaN into all the others.
        terms = torch.where(self.term_weights != 0, self.term_weights * sums, 0).sum(dim=(1, 2))
        return Outcome(terms, unmixed[0, 1], choices)

    def train(self, mode: bool = True) -> "Tida":
        super().train(mode)
        self.final.eval()
        return self

    def rate_share(self, parameter: str) -> float:
        inherited = self.live.backbone.architecture.pretrained and parameter.startswith(("live.backbone", "live.last"))
        return self.settings.backbone_rate if inherited else 1.0

    @property
    def _starts_from_data(self) -> bool:
        return self.live.backbone.architecture.pretrained and self.settings.initialise == "data"

    def preparation(self) -> Preparation:
        return prototypes_cost(self.live.prototypes, self.context) if self._starts_from_data else Preparation()

    @torch.no_grad()
    def prepare(self, scan: Scan) -> None:
        if self._starts_from_data:
            initialise_prototypes(
                self.live.prototypes, lambda images: self.final(images)["features"], scan, self.context
            )
            self.final.prototypes.copy_(self.live.prototypes)

    def unit_rows(self) -> list[nn.Parameter]:
        return [self.live.prototypes]

    @cached_property
    def _averaged(self) -> list[list[Tensor]]:
        """Listed once, after the move to the device: on a GPU, walking the modules costs more than the average."""
        pairs = [
            pair for pair in zip(self.final.parameters(), self.live.parameters(), strict=True) if pair[1].requires_grad
        ]
        pairs_of_buffers = zip(self.final.buffers(), self.live.buffers(), strict=True)
        return [
            list(side) for side in zip(*pairs, *(p for p in pairs_of_buffers if p[1].is_floating_point()), strict=True)
        ]

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        averaged, live = self._averaged
        torch._foreach_lerp_(averaged, live, 1 - min(self.settings.ema_decay, (1 + step) / (10 + step)))

    @torch.no_grad()
    def sweep(self, scan: Scan) -> None:
        """An image's temperature is how much the averaged model's favourite class varies between its views."""
        spread = torch.zeros_like(self.temperatures)
        weak: tuple[View, ...] = ("weak",)
        for ids, views in scan(self.context.pools.unlabelled, weak * self.settings.sweep_views):
            probabilities = torch.stack([self.final(view)["target"].softmax(dim=1) for view in views])
            favourite = probabilities.mean(dim=0).argmax(dim=1, keepdim=True)
            spread[upload(ids, spread.device)] = probabilities.std(dim=0).gather(1, favourite)[:, 0]
        spread = self.context.ranks.sum(spread)
        self.temperatures.copy_((spread / spread.max().clamp_min(1e-12)).clamp(self.settings.temperature, 1))
