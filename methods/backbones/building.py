"""From images between 0 and 1 to one float32 feature each.

timm takes seconds to import, so it is imported only where a network is built or run.
"""

import difflib
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from ...console import warn
from ...errors import TaxoscopeError, is_out_of_memory
from ..settings import ModelSettings
from .tail import Tail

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
    """After `cut`, its `network` is only the frozen trunk, and its `tail` has the blocks that learn."""

    mean: Tensor
    std: Tensor
    tail: Tail | None
    checkpointed = False

    def __init__(self, architecture: Architecture, weights: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.architecture, self.tail, self._mixed_precision = architecture, None, False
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

    @property
    def mixed_precision(self) -> bool:
        return self._mixed_precision

    @mixed_precision.setter
    def mixed_precision(self, enabled: bool) -> None:
        self._mixed_precision = enabled
        if self.tail:
            self.tail.mixed_precision = enabled

    @property
    def tail_blocks(self) -> int:
        return len(self.tail.blocks) if self.tail else 0

    def cut(self, blocks: int) -> Self:
        """Freeze all but the last so many blocks or stages, which become the `tail`. 0 leaves the backbone whole."""
        if blocks:
            from .cutting import cut

            side = self.architecture.image_size
            probe = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0)).to(self.mean)
            self.tail = cut(self.network, blocks, self.architecture.name, probe)
            self.tail.mixed_precision = self.mixed_precision
            self._trunk_shape = self.tail.prepare(self.network(probe)).shape[1:]
        return self.train(self.training)

    def lend_tail(self) -> Tail | None:
        """Return the tail for another module to own, so that `state_dict` here has frozen weights only.

        The backbone goes on running it.
        """
        self.__dict__["tail"] = tail = self.tail
        self._modules.pop("tail", None)
        return tail

    def train(self, mode: bool = True) -> Self:
        """A frozen trunk stays in evaluation mode, so that it always gives the same output for the same view."""
        return super().train(mode and not self.tail)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the features of images, or of the `trunk`'s output for them."""
        features: Tensor = self.tail(self.trunk(inputs)) if self.tail else self._run_network(inputs)
        return features

    def is_trunk_output(self, inputs: Tensor) -> bool:
        return bool(self.tail) and (inputs.dim() != 4 or inputs.shape[1] != 3 or inputs.shape[1:] == self._trunk_shape)

    def trunk(self, *batches: Tensor) -> Tensor:
        """Return the `tail`'s input for the rows of all `batches`, which are images or a cache's entries for them.

        Without a tail, that is the features.
        """
        first, tail = batches[0], self.tail
        if tail and self.is_trunk_output(first):
            if len(batches) == 1:
                return first.to(tail.dtype)
            # One copy both joins the entries and widens them from float16.
            return torch.cat(batches, out=first.new_empty(sum(map(len, batches)), *first.shape[1:], dtype=tail.dtype))
        images = first if len(batches) == 1 else torch.cat(batches)
        if not tail:
            features: Tensor = self(images)
            return features
        with torch.no_grad():
            if torch.compiler.is_exporting():
                return tail.prepare(self._run_network(images))
            pieces = images.split(4096 if images.is_cuda else 16)  # A CPU is fastest within its cache.
            return torch.cat([tail.prepare(self._run_network(piece)) for piece in pieces])

    def _run_network(self, images: Tensor) -> Tensor:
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
        if self.tail:
            self.tail.checkpointed = True
            return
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
        by_size = [list(alike) for _, alike in groupby(batches, lambda batch: batch.shape[1:])]
        if self.tail:
            return torch.cat([self.tail(self.trunk(*alike)) for alike in by_size])
        if not self.batch_norm:
            batches = [torch.cat(alike) for alike in by_size]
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


def tail_blocks(settings: ModelSettings) -> int:
    """Return how many blocks `Backbone.cut` is to leave learning, or 0 if the whole network learns."""
    if settings.train_blocks is None:
        return int(is_pretrained(settings))
    return 0 if settings.train_blocks == "all" else settings.train_blocks


def require_no_batch_norm_from_scratch(backbone: Backbone) -> None:
    """For a method that keeps its network in evaluation mode, where batch normalisation never learns statistics."""
    if backbone.batch_norm and not (backbone.architecture.pretrained or backbone.tail):
        raise TaxoscopeError(
            "This method cannot train a model.backbone that has batch normalisation from scratch. "
            "Use pretrained weights, a ViT, or small_cnn for tiny images."
        )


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
