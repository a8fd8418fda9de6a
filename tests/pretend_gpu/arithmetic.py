"""Carrying an operator out on the CPU, or only giving results of the right shape."""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_PRODUCTS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)
_KNOWN_SHAPES = {}


def compute(operator, arguments, keywords):
    """Products of bfloat16 are summed in float32, as on a GPU. Many CPUs are ten times slower otherwise."""
    if operator.overloadpacket in _PRODUCTS and arguments[0].dtype == torch.bfloat16 and not keywords:
        results = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)
    return operator(*arguments, **keywords)


def zero_pages(size):
    """They take no memory until they are written to."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > 2**16 else bytearray(size)
    return torch.from_numpy(np.frombuffer(pages, np.uint8)).untyped_storage()


def laid_on(storage, dtype, *layout):
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def layout_of(tensor):
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


class _Shape(NamedTuple):
    size: int  # of the storage
    layout: tuple


def _shapes(operator, arguments, keywords):
    shapes, options = tree_map_only(
        torch.Tensor,
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
        (arguments, keywords),
    )
    if "device" in options:
        options["device"] = torch.device("meta")
    results = operator(*shapes, **options)
    if operator.overloadpacket is aten.convolution and torch.channels_last in map(suggest_memory_format, shapes[:2]):
        # The meta device loses this layout, and a replay would then round otherwise than the passes it recorded.
        results = results.contiguous(memory_format=torch.channels_last)
    return tree_map_only(torch.Tensor, lambda x: _Shape(x.untyped_storage().nbytes(), layout_of(x)), results)


def hollow(operator, arguments, keywords):
    if operator._schema.is_mutable:
        return keywords.get("out", arguments[0]) if operator._schema.returns else None
    given = tree_leaves((arguments, keywords))
    call = operator, *keywords, *(layout_of(x) if isinstance(x, torch.Tensor) else (type(x), x) for x in given)
    if call not in _KNOWN_SHAPES:  # torch works them out in Python, which takes longer than most arithmetic
        _KNOWN_SHAPES[call] = _shapes(operator, arguments, keywords)
    return tree_map(
        lambda x: laid_on(zero_pages(x.size), *x.layout) if isinstance(x, _Shape) else x,
        _KNOWN_SHAPES[call],
        is_leaf=lambda x: isinstance(x, _Shape),
    )
