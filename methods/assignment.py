"""Balanced soft assignments of images to prototypes, for a method that has one level of them."""

from torch import Tensor

from ..kernels import torch_forms
from ..kernels.collectives import Ranks


def sinkhorn(
    scores: Tensor, ranks: Ranks, epsilon: float = 0.05, iterations: int = 3, prior: Tensor | None = None
) -> Tensor:
    """Return soft targets, without gradient, for this rank's (..., rows, prototypes) scores.

    Each row sums to 1. Over all ranks' rows, the prototypes' totals approach the proportions of `prior`, which has a
    positive number for each prototype, or else are equal.
    """
    views = scores.reshape(scores.shape[:-2].numel(), *scores.shape[-2:])
    log_prior = scores.new_zeros(scores.shape[-1]) if prior is None else prior.log()
    return torch_forms.sinkhorn(views, log_prior[None], [scores.shape[-1]], epsilon, iterations, ranks).view(
        scores.shape
    )
