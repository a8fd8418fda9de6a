"""Cutting a ViT into its frozen trunk and the one block that learns."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import TaxoscopeError
from .building import Backbone


class Tokens(NamedTuple):
    """The trunk's output, with all that is the same in both loops of a step already done."""

    first: Tensor  # the class token, (rows, width)
    standard: Tensor  # every token at zero mean and unit variance, (rows, tokens, width)


def is_plain_vit(backbone: Backbone) -> bool:
    from timm.models.vision_transformer import Block, VisionTransformer  # slow to import

    vit: Any = backbone.network
    block: Any = vit.blocks[-1] if isinstance(vit, VisionTransformer) and vit.global_pool == "token" else None
    return (
        type(block) is Block
        and isinstance(block.norm1, nn.LayerNorm)
        and all(name in ("qkv", "proj") or not list(part.parameters()) for name, part in block.attn.named_children())
    )


def require_plain_vit(backbone: Backbone) -> None:
    if not is_plain_vit(backbone):
        raise TaxoscopeError(
            "Training the last block needs a plain ViT with a class token, and model.backbone is not one. "
            "Use one such as facebook/dinov2-small."
        )


class LastBlock(nn.Module):
    """Takes the last block and the final norm out of `backbone`, which then gives frozen tokens."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        require_plain_vit(backbone)
        backbone.requires_grad_(False).eval()
        vit: Any = backbone.network
        self.block: Any = vit.blocks[-1].requires_grad_(True)
        self.norm = nn.Sequential(vit.norm, vit.fc_norm)
        vit.blocks, vit.norm, vit.fc_norm, vit.global_pool = vit.blocks[:-1], nn.Identity(), nn.Identity(), ""

    def prepare(self, tokens: Tensor) -> Tokens:
        return Tokens(tokens[:, 0].clone(), F.layer_norm(tokens, tokens.shape[-1:], eps=self.block.norm1.eps))

    @torch.no_grad()
    def tokens(self, trunk: Backbone, inputs: Tensor) -> Tokens:
        """From images, or from the trunk's cached output for them."""
        if torch.compiler.is_exporting():
            inputs = trunk(inputs)
        elif inputs.dim() == 4:  # in pieces, since a CPU is fastest within its cache
            inputs = torch.cat([trunk(piece) for piece in inputs.split(4096 if inputs.is_cuda else 16)])
        return self.prepare(inputs.to(self.block.norm1.weight.dtype))

    def forward(self, tokens: Tokens) -> Tensor:
        """The class token's row of the block's output, exactly, at a small part of the cost.

        With one query, no token needs a key or a value of its own. The query goes back through the key
        matrix, and the value matrix is applied after the tokens have been averaged. The keys' biases add
        the same to every token's score, and so drop out.
        """
        block, attention = self.block, self.block.attn
        heads, gain, shift = attention.num_heads, block.norm1.weight, block.norm1.bias
        to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, heads, -1))
        query_bias, _, value_bias = (0, 0, 0) if attention.qkv.bias is None else attention.qkv.bias.view(3, heads, -1)

        query = torch.einsum("nd,hed->nhe", tokens.standard[:, 0] * gain + shift, to_query) + query_bias
        probe = torch.einsum("nhe,hed->nhd", query * attention.scale, to_key) * gain
        averaged = (probe @ tokens.standard.mT).softmax(dim=2) @ tokens.standard
        value = torch.einsum("nhd,hed->nhe", averaged * gain + shift, to_value) + value_bias
        x = tokens.first + block.ls1(attention.proj(value.flatten(1)))
        features: Tensor = self.norm(x + block.ls2(block.mlp(block.norm2(x))))
        return features
