"""A pretrained backbone, the clustering's metric and memory, and a small head that can learn."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import TaxoscopeError
from ..backbones.building import Backbone, build_backbone, is_pretrained, tail_blocks
from ..clustering.metric import metric_width
from ..clustering.model import Memory, predict, upgraded_memory
from ..clustering.placement import group_count
from ..method import TEMPERATURE, Categories, Classifier, Guide, Weights
from ..settings import DiscoverSettings, ModelSettings

HIDDEN = 512
LEAST_AFFINITY = 0.4  # to a group. Below it lies the group of leftovers, which have nothing in common.
PRIOR_WEIGHT = 32  # images that the stored prior counts for, when it adapts


def discovery_backbone(model: ModelSettings, finetune: bool) -> Backbone:
    if not is_pretrained(model):
        raise TaxoscopeError(
            f"model.backbone={model.backbone} has no pretrained weights, and discover needs them. "
            "Name a hub id, a folder or a timm name with a tag, or set model.pretrained=true."
        )
    if model.train_blocks and not finetune:
        raise TaxoscopeError("model.train_blocks has no effect while the backbone is frozen. Set method.finetune=true.")
    backbone = build_backbone(model)
    if finetune:
        copy.deepcopy(backbone).cut(tail_blocks(model))  # A backbone that cannot be cut is refused at the start.
    return backbone


class _Buffers(nn.Module):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone())


class DiscoverNetwork(Classifier):
    adaptation_views = ("centre",)
    # The clustering's `Head` and `Hierarchy`, of which only the prototypes learn.
    centre: Tensor
    projection: Tensor
    sharpness: Tensor
    reach: Tensor
    log_prior: Tensor
    centroids: Tensor
    ancestry: Tensor

    def __init__(self, backbone: Backbone, settings: DiscoverSettings, categories: Categories) -> None:
        super().__init__(backbone if settings.finetune else backbone.requires_grad_(False), settings, categories)
        classes, known, tree = categories
        self.last = backbone.lend_tail()
        self._sizes, width = [classes, group_count(classes), 2 * classes], metric_width(backbone.width, len(known))
        shapes = {
            "centre": (backbone.width,),
            "projection": (backbone.width, width),
            "sharpness": (),
            "reach": (),
            "log_prior": (classes,),
            "centroids": (sum(self._sizes), backbone.width),
            "ancestry": (classes, len(tree.names) if tree else 0),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.prototypes = nn.Parameter(torch.zeros(classes, width))
        self.mlp = nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU(), last := nn.Linear(HIDDEN, width, bias=False))
        nn.init.zeros_(last.weight)  # so that training starts from the clustering's own answers
        self.memory: _Buffers | None = None
        self.eval()

    @torch.no_grad()
    def start_from(self, guide: Guide) -> None:
        for name, tensor in (guide.head._asdict() | guide.hierarchy._asdict()).items():
            getattr(self, name).copy_(tensor)
        self.memory = guide.memory and _Buffers(guide.memory._asdict())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Only the stored memory knows its own size."""
        keys = [key for key in state_dict if key.startswith(f"{prefix}memory.")]
        stored = upgraded_memory({key.rpartition(".")[2]: state_dict.pop(key) for key in keys})
        state_dict |= {f"{prefix}memory.{name}": part for name, part in stored.items()}
        if self.memory is None and stored:
            self.memory = _Buffers(stored)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def train(self, mode: bool = True) -> "DiscoverNetwork":
        return super().train(False)

    def centred(self, inputs: Tensor) -> Tensor:
        """Features, from images or from the backbone's cached output for them."""
        features = inputs.float() if inputs.dim() == 2 else self.backbone(inputs)
        return F.normalize(features) - self.centre

    def whitened(self, centred: Tensor) -> Tensor:
        return F.normalize(centred @ self.projection)

    def logits(self, whitened: Tensor) -> Tensor:
        """Before the prior."""
        features = F.normalize(whitened + self.mlp(whitened * whitened.shape[1] ** 0.5) / whitened.shape[1] ** 0.5)
        return self.sharpness * features @ F.normalize(self.prototypes).T

    def _scores(self, centred: Tensor, logits: Tensor) -> dict[str, Tensor]:
        rows, features, scores = self.whitened(centred), F.normalize(centred), {}
        cosines = rows @ F.normalize(self.prototypes).T
        if self.memory:
            memory = Memory(*(getattr(self.memory, name) for name in Memory._fields))
            logits, scores["unfamiliar"], _, confidence = predict(memory, rows, logits, cosines)
            scores |= {"confidence": confidence} if logits.shape[1] < 3 else {}
        else:  # Format 1 has none. There an image far from every prototype keeps its category, with less confidence.
            logits = logits * (self.reach / torch.maximum(1 - cosines.amax(dim=1, keepdim=True), self.reach)) ** 3
        _, coarse, fine = (features @ self.centroids.T).split(self._sizes, dim=1)
        scores |= {"target": logits * TEMPERATURE, "coarse": coarse, "fine": fine, "features": features}
        return scores | ({"nodes": logits.softmax(dim=1) @ self.ancestry} if self.ancestry.shape[1] else {})

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        centred = self.centred(images)
        return self._scores(centred, self.logits(self.whitened(centred)) + self.log_prior)

    def adapted(self, views: Tensor, weights: Weights | None) -> tuple[dict[str, Tensor], Weights]:
        """Estimate how common each category is among these images, by EM (Saerens et al., 2002)."""
        centred = self.centred(views[0])
        logits = self.logits(self.whitened(centred))
        counts = before = weights["counts"] if weights else PRIOR_WEIGHT * self.log_prior.exp()
        for _ in range(10):
            counts = before + (logits + counts.log()).softmax(dim=1).sum(dim=0)
        return self._scores(centred, logits + (counts / counts.sum()).log()), {"counts": counts}

    def affinities(self) -> dict[str, Tensor]:
        target, coarse, fine = self.centroids.split(self._sizes)
        return {"coarse": F.threshold(target @ coarse.T, LEAST_AFFINITY, 0), "fine": target @ fine.T}
