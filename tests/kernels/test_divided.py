"""Operators whose rows are divided among ranks, against the same rows in one piece."""

import ctypes

import equations
import torch
import torch.nn.functional as F
from forked import on_ranks

from taxoscope.kernels import operators, runtime
from taxoscope.kernels.batch_norm import batch_norm

SIZES = [5, 40]


def scores_and_prior():
    random = torch.Generator().manual_seed(0)
    return torch.rand(2, 11, 45, generator=random) * 2 - 1, torch.randn(2, 45, generator=random)


def assignments(ranks, driver):
    library = runtime.Library(ctypes.CDLL(str(driver)), 0, b"")
    runtime.library = lambda device: library
    scores, log_prior = scores_and_prior()
    own = scores[:, ranks.share(11)]
    forms = operators.TORCH, operators.fused()
    return torch.stack([form.sinkhorn(own, log_prior, SIZES, e, 3, ranks) for e in (0.05, 1e-3) for form in forms])


def test_both_forms_of_sinkhorn_span_the_ranks_at_any_sharpness(build_driver):
    *usual, sharp, fused_sharp = torch.cat(on_ranks(assignments, 3, build_driver("driver")), dim=2)
    scores, log_prior = scores_and_prior()
    for view in range(2):
        levels = zip(scores[view].split(SIZES, 1), log_prior[view].double().exp().split(SIZES), strict=True)
        expected = torch.cat([equations.sinkhorn(*level) for level in levels], dim=1).float()
        torch.testing.assert_close([form[view] for form in usual], [expected] * 2, rtol=0, atol=2e-5)
    whole = operators.TORCH.sinkhorn(scores.double(), log_prior.double(), SIZES, 1e-3, 3).float()
    torch.testing.assert_close([sharp, fused_sharp], [whole] * 2, rtol=0, atol=1e-3)


def nearly_constant():
    return 100 + 0.1 * torch.randn(9, 6, generator=torch.Generator().manual_seed(0))


def normalised(ranks):
    return batch_norm(nearly_constant()[ranks.share(9)], torch.ones(6), torch.zeros(6), 1e-5, ranks, 9)


def test_a_small_variance_survives_beside_a_large_mean():
    rows, statistics = zip(*on_ranks(normalised, 2), strict=True)
    x = nearly_constant().double()
    torch.testing.assert_close(torch.cat(rows), F.batch_norm(x, None, None, training=True).float(), atol=1e-3, rtol=0)
    torch.testing.assert_close(statistics[1], torch.stack([x.mean(dim=0), x.var(dim=0)]).float(), atol=0, rtol=1e-3)
