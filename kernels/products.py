"""Many matrix products at once: the small ones in one launch, the large ones by cuBLAS."""

from typing import NamedTuple

from torch import Tensor

from . import runtime

MAX_PRODUCTS, MAX_TERMS, TILE = 8, 3, 32  # as in csrc/affinity.cu
LARGE = 2**28  # multiplications, past which cuBLAS's speed outweighs a launch of its own
_TERM_FIELDS = 11
_PRODUCT_FIELDS = 6 + MAX_TERMS * _TERM_FIELDS


class Product(NamedTuple):
    """`out`, whose rows are contiguous, becomes the sum of `left @ right.T` over the terms."""

    out: Tensor
    terms: list[tuple[Tensor, Tensor]]


def multiply(products: list[Product]) -> None:
    fields: list[int] = []
    count = blocks = 0
    for out, terms in products:
        rows, columns = out.shape
        work = rows * columns * sum(left.shape[1] for left, _ in terms)
        if work > LARGE or len(terms) > MAX_TERMS or count == MAX_PRODUCTS:
            for place, (left, right) in enumerate(terms):
                out.addmm_(left.float(), right.float().T, beta=min(place, 1))
            continue
        fields += [out.data_ptr(), out.stride(0), rows, columns, blocks, len(terms)]
        for left, right in terms:
            fields += [*runtime.strided(left), *runtime.strided(right), left.shape[1]]
        fields += [0] * _TERM_FIELDS * (MAX_TERMS - len(terms))
        count, blocks = count + 1, blocks + -(-rows // TILE) * -(-columns // TILE)
    if count:
        unused = [0] * _PRODUCT_FIELDS * (MAX_PRODUCTS - count)
        runtime.launch("products", products[0].out.device, blocks, [count, *fields, *unused])
