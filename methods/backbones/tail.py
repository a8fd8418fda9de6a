"""The tail of a backbone: its last blocks, which learn, and the frozen layers that pool their output into a feature."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


class Positions(nn.Module):
    """Gives blocks the arguments that they take besides their input. Most take none."""

    def forward(self, x: Tensor, block: int) -> dict[str, Tensor]:
        """`block` counts from the end of the network, so the last is -1."""
        return {}


class RotaryPositions(Positions):
    """The rotary embedding of timm's `Eva`, which includes DINOv3."""

    def __init__(self, rope: nn.Module, prefix_tokens: int, any_grid: bool, per_block: bool) -> None:
        super().__init__()
        self.rope: Any = rope
        self._prefix_tokens, self._any_grid, self._per_block = prefix_tokens, any_grid, per_block

    def forward(self, x: Tensor, block: int) -> dict[str, Tensor]:
        side = math.isqrt(x.shape[1] - self._prefix_tokens)
        rope = self.rope.get_embed(shape=(side, side)) if self._any_grid else self.rope.get_embed()
        return {"rope": rope[block] if self._per_block else rope}


class RelativePositions(Positions):
    """The table of attention biases that all blocks of a BEiT share."""

    def __init__(self, bias: nn.Module) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, x: Tensor, block: int) -> dict[str, Tensor]:
        return {"shared_rel_pos_bias": self.bias()}


class Tail(nn.Module):
    """Turns the frozen trunk's output into one feature an image.

    It is always in evaluation mode, so batch normalisation keeps its pretrained statistics, and an image's feature does
    not depend on its batch or on the number of ranks.
    """

    input_kind = "raw"  # Cached inputs of different kinds are kept apart.
    mixed_precision = False
    checkpointed = False
    twice_differentiable = False  # Fused attention has first derivatives only.

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.earlier = nn.ModuleList(blocks[:-1])
        self.block: Any = blocks[-1]

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.earlier, self.block]

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def frozen_names(self) -> set[str]:
        """Return the names of the parameters outside the blocks, which never learn."""
        return {name for name, _ in self.named_parameters() if not name.startswith(("earlier.", "block."))}

    def prepare(self, output: Tensor) -> Tensor:
        """Return the tail's input for the trunk's `output`. This does the work that no learned weight affects."""
        return output

    def after_mixup(self, inputs: Tensor) -> Tensor:
        """Return a valid input for a weighted mean of inputs."""
        return inputs

    def _autocast(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, enabled=self.mixed_precision, cache_enabled=False)

    def _call(self, module: nn.Module, weights: dict[str, Tensor], x: Tensor, arguments: dict[str, Tensor]) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH) if self.twice_differentiable and torch.is_grad_enabled() else nullcontext():
            output: Tensor = torch.func.functional_call(module, weights, (x,), arguments)
        return output

    def _run(self, module: nn.Module, x: Tensor, **arguments: Tensor) -> Tensor:
        if not (self.checkpointed and torch.is_grad_enabled()):
            return self._call(module, {}, x, arguments)
        # The second run needs the weights of the first, which may be an inner step's and gone from the module by then.
        output: Tensor = checkpoint(
            self._call, module, dict(module.named_parameters()), x, arguments, use_reentrant=False
        )
        return output


class Pooling(nn.Module):
    """What follows a network's last block: the `closing` layers of its `forward_features`, and its `forward_head`."""

    def __init__(self, network: nn.Module, closing: Sequence[str]) -> None:
        super().__init__()
        self.network: Any = network
        self._closing = closing

    def forward(self, x: Tensor) -> Tensor:
        for name in self._closing:
            x = getattr(self.network, name)(x)
        features: Tensor = self.network.forward_head(x)
        return features


class FullTail(Tail):
    """Runs every block on all tokens or pixels, as timm does."""

    def __init__(self, blocks: Sequence[nn.Module], positions: Positions, pooling: Pooling) -> None:
        super().__init__(blocks)
        self.positions, self.pooling = positions, pooling

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.to(self.dtype)
        with self._autocast(x):
            for place, block in enumerate(self.blocks, -len(self.blocks)):
                x = self._run(block, x, **self.positions(x, place))
            return self._run(self.pooling, x).to(self.dtype)


class ClassTokenTail(Tail):
    """For a plain ViT whose feature is its class token, so that the last block needs only that token's row.

    If that block is the only one, an input is (1 + tokens, width): the class token, and then every token at zero mean
    and unit variance. A cache then holds the tokens already normalised.
    """

    def __init__(self, blocks: Sequence[nn.Module], norm: nn.Module) -> None:
        super().__init__(blocks)
        self.norm = norm
        if not self.earlier:
            self.input_kind = "normalised"

    def _normalised(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], eps=self.block.norm1.eps)

    def prepare(self, output: Tensor) -> Tensor:
        return output if self.earlier else torch.cat([output[:, :1], self._normalised(output)], dim=1)

    def after_mixup(self, inputs: Tensor) -> Tensor:
        return inputs if self.earlier else torch.cat([inputs[:, :1], self._normalised(inputs[:, 1:])], dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs.to(self.dtype)
        if not self.earlier:
            return self._class_row(x[:, 0], x[:, 1:])
        with self._autocast(x):
            for block in self.earlier:
                x = self._run(block, x)
        return self._class_row(x[:, 0], self._normalised(x))

    def _class_row(self, first: Tensor, normalised: Tensor) -> Tensor:
        """Return the class token's row of the last block's output, exactly, at a small part of the cost.

        With one query, no token needs a key or a value of its own. The query goes back through the key
        matrix, and the value matrix is applied after the tokens have been averaged. The keys' biases add
        the same to every token's score, and so drop out.
        """
        block, attention = self.block, self.block.attn
        heads, gain, shift = attention.num_heads, block.norm1.weight, block.norm1.bias
        to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, heads, -1))
        query_bias, _, value_bias = (0, 0, 0) if attention.qkv.bias is None else attention.qkv.bias.view(3, heads, -1)

        query = torch.einsum("nd,hed->nhe", normalised[:, 0] * gain + shift, to_query) + query_bias
        probe = torch.einsum("nhe,hed->nhd", query * attention.scale, to_key) * gain
        averaged = (probe @ normalised.mT).softmax(dim=2) @ normalised
        value = torch.einsum("nhd,hed->nhe", averaged * gain + shift, to_value) + value_bias
        x = first + block.ls1(attention.proj(value.flatten(1)))
        features: Tensor = self.norm(x + block.ls2(block.mlp(block.norm2(x))))
        return features
