"""A ViT on images of another side than it was built for.

timm's `dynamic_img_size` gives the same values. It must be chosen before a method has asked for any crops, and it
refuses a `model.image_size` that is no multiple of the patch, which stored models may have.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers.patch_embed import PatchEmbed
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn


def at_side(network: nn.Module, side: int) -> Callable[[Tensor], Tensor]:
    """For one pass, since it holds position embeddings made from the present ones. Other networks stay as they are."""
    vit: Any = network
    if not isinstance(network, VisionTransformer) or type(vit.patch_embed) is not PatchEmbed or vit.dynamic_img_size:
        return network
    patches, weights = vit.patch_embed, {}
    if vit.pos_embed is not None:
        # As a matrix product, since interpolation has no deterministic gradient on a GPU.
        identity = torch.eye(vit.pos_embed.shape[1], dtype=vit.pos_embed.dtype, device=vit.pos_embed.device)[None]
        grid, prefix = patches.dynamic_feat_size((side, side)), 0 if vit.no_embed_class else vit.num_prefix_tokens
        weights["pos_embed"] = resample_abs_pos_embed(identity, grid, patches.grid_size, prefix) @ vit.pos_embed

    def run(images: Tensor) -> Tensor:
        strict, patches.strict_img_size = patches.strict_img_size, False
        try:
            features: Tensor = torch.func.functional_call(vit, weights, (images,), tie_weights=False)
        finally:
            patches.strict_img_size = strict
        return features

    return run
