"""Cutting a timm network into a frozen trunk and a tail that learns."""

import copy
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from ...errors import TaxoscopeError, is_out_of_memory
from .tail import ClassTokenTail, FullTail, Pooling, Positions, RelativePositions, RotaryPositions, Tail

_CONTAINERS = ("blocks", "stages", "layers")  # Most networks keep their blocks or stages in one of these.
_NUMBERED = re.compile(r"(layer|stage|s)\d+")  # ResNets and RegNets have an attribute for each stage.


def _block_names(network: nn.Module) -> list[str]:
    """Return the paths of a ViT's blocks or a ConvNet's stages, in order."""
    for name in _CONTAINERS:
        if isinstance(container := getattr(network, name, None), nn.Sequential | nn.ModuleList):
            return [f"{name}.{child}" for child, _ in container.named_children()]
    return [name for name, _ in network.named_children() if _NUMBERED.fullmatch(name)]


def _children_run(network: nn.Module, work: Callable[[], Tensor]) -> tuple[list[str], Tensor]:
    """Return the names of the network's children in the order in which `work` first runs them, and its result."""
    order: dict[str, None] = {}
    with ExitStack() as hooks:
        for name, child in network.named_children():
            for part in child.modules():
                hooks.enter_context(
                    part.register_forward_pre_hook(partial(lambda name, *_: order.setdefault(name), name))
                )
        result = work()
    return list(order), result


def _needs_one_row(network: Any, block: Any) -> bool:
    """Say whether the feature is the class token alone, after a block of plain attention."""
    return (
        type(network).forward_head is VisionTransformer.forward_head
        and network.global_pool == "token"
        and type(block) is Block
        and isinstance(block.norm1, nn.LayerNorm)
        and block.norm1.bias is not None
        and all(
            isinstance(part, nn.Linear if name in ("qkv", "proj") else nn.Identity | nn.Dropout)
            for name, part in block.attn.named_children()
        )
        and not list(block.attn.parameters(recurse=False))
    )


def _positions(network: Any) -> Positions:
    if (rope := getattr(network, "rope", None)) is not None:
        any_grid = network.dynamic_img_size or not hasattr(rope, "feat_shape")
        return RotaryPositions(
            copy.deepcopy(rope), network.num_prefix_tokens, any_grid, getattr(network, "rope_mixed", False)
        )
    if (bias := getattr(network, "rel_pos_bias", None)) is not None:
        return RelativePositions(copy.deepcopy(bias))
    return Positions()


def _with_only(network: nn.Module, children: list[str]) -> nn.Module:
    """Return a network of the same class and options that holds these children and no other weights."""
    part = copy.copy(network)
    part._modules = {name: child for name, child in network._modules.items() if name in children or child is None}
    part._parameters, part._buffers = {}, {}
    return part


def _unpooled(x: Tensor) -> Tensor:
    return x


def _take_tail(network: Any, names: list[str], probe: Tensor) -> Tail:
    body, output = _children_run(network, lambda: network.forward_features(probe))
    head, _ = _children_run(network, lambda: network.forward_head(output))
    holder, nested, _ = names[-1].partition(".")
    closing, blocks = body[body.index(holder) + 1 :], [network.get_submodule(name) for name in names]
    tail: Tail
    if _needs_one_row(network, blocks[-1]):
        tail = ClassTokenTail(blocks, nn.Sequential(network.norm, network.fc_norm))
    else:
        tail = FullTail(blocks, _positions(network), Pooling(_with_only(network, closing + head), closing))
    if nested:
        setattr(network, holder, getattr(network, holder)[: -len(names)])
    for name in (*closing, *head, *([] if nested else names)):
        setattr(network, name, nn.Identity())
    network.forward_head = _unpooled
    return tail


@torch.no_grad()
def cut(network: nn.Module, count: int, name: str, probe: Tensor) -> Tail:
    """Take the last `count` blocks and all that follows them out of `network`, which is frozen and becomes the trunk.

    The two parts are checked against the whole on the images of `probe`, since timm has no common form for networks.
    """
    names, remedy = _block_names(network), "Set model.train_blocks=all, or use a ViT, a ResNet or a ConvNeXt."
    if not names:
        raise TaxoscopeError(f"{name} has no blocks or stages for model.train_blocks to count. {remedy}")
    if count > len(names):
        raise TaxoscopeError(
            f"model.train_blocks={count} is more than the {len(names)} blocks or stages of {name}. Set it to at most "
            f"{len(names)}, or to all."
        )
    expected = network.requires_grad_(False).eval()(probe)
    try:
        tail = _take_tail(network, names[-count:], probe).eval()
        same = (tail(tail.prepare(network(probe))) - expected).norm() <= 1e-2 * expected.norm()
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        same = False
    if not same:
        raise TaxoscopeError(f"The last blocks of {name} cannot be run apart from the others. {remedy}")
    for block in tail.blocks:
        block.requires_grad_(True)
    return tail
