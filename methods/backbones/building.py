"""From images between 0 and 1 to one float32 feature each.

timm takes seconds to import, so it is imported only where a network is built or run.
"""

import difflib
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ...console import warn
from ...errors import TaxoscopeError, is_out_of_memory
from ..settings import ModelSettings

SMALL_CNN = "small_cnn"


class Architecture(BaseModel):
    """Enough to build a backbone again without the place that its weights came from."""

    name: str
    options: dict[str, Any]
    image_size: int
    stem: str
    pretrained: bool = False
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def _small_cnn(image_size: int) -> nn.Module:
    """For tiny images. Group normalisation keeps every image independent of its batch."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(8, outputs), nn.ReLU()]
    side = -(-image_size // 2)
    window = -(-side // 4)  # adaptive pooling has no deterministic gradient on a GPU
    pool = nn.AvgPool2d(window) if window > 1 else nn.Identity()
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.Linear(64 * (side // window) ** 2, 128))


def _network(architecture: Architecture, weights: dict[str, Any] | None) -> nn.Module:
    import timm
    from timm.models.resnet import ResNet

    from .loading import load_network

    if architecture.name == SMALL_CNN:
        return _small_cnn(architecture.image_size)
    options = {**architecture.options, "num_classes": 0}
    if getattr(timm.models.get_pretrained_cfg(architecture.name), "fixed_input_size", False):
        options["img_size"] = architecture.image_size  # timm resamples position embeddings, with antialiasing
    network = (
        load_network(architecture.name, weights, options)
        if weights
        else timm.create_model(architecture.name, **options)
    )
    if architecture.stem != "standard" and isinstance(network, ResNet):
        stem = nn.Conv2d(3, len(network.get_parameter("bn1.weight")), 3, padding=1, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        network.add_module("conv1", stem)
        if architecture.stem == "3x3":
            network.add_module("maxpool", nn.Identity())
    return network


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    checkpointed = False

    def __init__(self, architecture: Architecture, weights: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.architecture, self.mixed_precision = architecture, False
        self.replay: Callable[[list[Tensor]], Tensor] | None = None  # recorded passes, where the trainer has them
        self._sides = {architecture.image_size}  # at which it has worked
        self.register_buffer("mean", torch.tensor(architecture.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(3, 1, 1), persistent=False)
        try:
            self.network = _network(architecture, weights).to(memory_format=torch.channels_last)
            with torch.no_grad():
                self.width: int = self.eval()(torch.zeros(1, 3, *[architecture.image_size] * 2)).shape[1]
        except (RuntimeError, AssertionError, TypeError) as error:
            raise TaxoscopeError(
                f"model.backbone does not work at model.image_size={architecture.image_size} with these "
                f"settings ({str(error).splitlines()[0]}). Change one of them."
            ) from None
        self.train()
        self.batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules())

    def forward(self, images: Tensor) -> Tensor:
        """ConvNets that end in global pooling take any side, and plain ViTs any multiple of their patch."""
        from .resizing import at_side

        side, usual = images.shape[-1], self.architecture.image_size
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        network = self.network if side == usual else at_side(self.network, side)
        try:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self.mixed_precision, cache_enabled=False):
                features: Tensor = network(x)
        except (RuntimeError, AssertionError) as error:
            if side in self._sides or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                raise
            reason = str(error).partition("\n")[0]
            raise TaxoscopeError(
                f"{self.architecture.name} is built for model.image_size={usual}, and does not take views of {side} "
                f"pixels ({reason}). Use a ResNet as model.backbone, or a plain ViT whose patch divides that side."
            ) from None
        if side != usual:
            self._sides.add(side)
        return features.to(images.dtype)

    def checkpoint_activations(self) -> None:
        """Keep only each block's input for the backward pass, which then runs the block again."""
        try:
            network: Any = self.network
            network.set_grad_checkpointing(True)
        except (AttributeError, AssertionError):
            raise TaxoscopeError(
                f"{self.architecture.name} cannot compute its activations again. Set checkpoint.activations=false."
            ) from None
        self.checkpointed = True

    def plain_passes(self, batches: list[Tensor]) -> Tensor:
        return torch.cat([self(batch) for batch in batches])

    def passes(self, batches: list[Tensor]) -> Tensor:
        """The features of all `batches`. Batch normalisation sees each alone; without it, one pass a size is faster."""
        if not self.batch_norm:
            batches = [torch.cat(list(alike)) for _, alike in groupby(batches, lambda batch: batch.shape[1:])]
        try:
            return (self.replay or self.plain_passes)(batches)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise TaxoscopeError(
                "Batch normalisation needs two images on each rank at this image size. Raise train.batch_size."
            ) from None


def _start_norms_at_one(network: nn.Module) -> None:
    """Afterwards, since timm's own option is an error for networks that have no such blocks."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.GroupNorm) and module.affine and not module.weight.any():
            nn.init.ones_(module.weight)


def _is_bare(name: str) -> bool:
    import timm

    return name == SMALL_CNN or ("." not in name and timm.is_model(name))


def is_pretrained(settings: ModelSettings) -> bool:
    return not _is_bare(settings.backbone) if settings.pretrained is None else settings.pretrained


def build_backbone(settings: ModelSettings, needs_weights: bool = False) -> Backbone:
    import timm

    from . import pretrained

    name, size = settings.backbone, settings.image_size
    bare_name, from_scratch = _is_bare(name), not is_pretrained(settings)
    if not bare_name and not any(c in name for c in "./") and not Path(name).is_dir():
        near = difflib.get_close_matches(name, timm.list_models(), n=1)
        hint = f"Did you mean {near[0]}?" if near else "Try resnet18."
        raise TaxoscopeError(f"model.backbone={name} is not a timm model, a hub id or a folder. {hint}")
    options: dict[str, Any] = {"channels": settings.widths} if settings.widths else {}
    if not (from_scratch and bare_name):
        found = pretrained.find(name)
        name, options = found.name, found.options
        if not from_scratch:
            statistics = {key: found.description[key] for key in ("mean", "std")}
            architecture = Architecture(
                name=name, options=options, stem="standard", pretrained=True, image_size=size, **statistics
            )
            return Backbone(architecture, found.description)
    if needs_weights and settings.pretrained is None:
        warn(
            f"model.backbone={name} has random weights, and this method is meant for pretrained ones. "
            "Set model.pretrained=true, or name a tag or a hub id."
        )
    backbone = Backbone(
        Architecture(
            name=name, options=options, stem=settings.stem, mean=settings.mean, std=settings.std, image_size=size
        )
    )
    if not settings.zero_init_last:
        _start_norms_at_one(backbone)
    return backbone
