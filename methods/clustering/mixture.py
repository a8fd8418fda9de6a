"""A mixture of unit vectors in which neighbours vote, fitted by neighbourhood EM (Ambroise et al., 1997).

Assignments are hard. The known classes come first, and a labelled row stays in its class. A row can move only to a
neighbour's category, so a round's work grows with the rows and not with the categories.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.neighbours import cosines_with
from .graph import Graph, sums_by
from .tuning import Tuning


class Mixture(NamedTuple):
    assignments: Tensor  # (rows,)
    sums: Tensor  # (categories, width)
    sizes: Tensor  # (categories,)
    sharpness: float  # turns cosines with the centres into logits
    log_prior: Tensor  # (categories,)


def halves(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return whether each row lies in the second half of its group, along the axis on which the group spreads most."""
    means = sums_by(groups, rows, count) / groups.bincount(minlength=count).clamp_min(1)[:, None]
    offsets = (-means)[groups].add_(rows)
    places: Tensor = offsets.norm(dim=1) ** 8  # Power iteration starts from the furthest rows.
    order = groups.argsort(stable=True)
    starts = torch.searchsorted(groups[order], torch.arange(count, device=rows.device))
    for _ in range(8):
        axes = F.normalize(F.embedding_bag(order, offsets, starts, mode="sum", per_sample_weights=places[order]))
        places = cosines_with(offsets, axes, groups[:, None])[:, 0]
    return places > 0


def m_step(rows: Tensor, assignments: Tensor, tuning: Tuning) -> Mixture:
    """Return the mixture of these `assignments`, which are renumbered so that no category is empty."""
    counts = assignments.bincount()
    assignments, sizes = ((counts > 0).cumsum(0) - 1)[assignments], counts[counts > 0].float()
    sums = sums_by(assignments, rows, len(sizes))
    spread = max(1e-3, 1 - float(sums.norm(dim=1).sum()) / len(rows))
    log_prior = (tuning.prior_power * sizes.log()).log_softmax(dim=0)
    return Mixture(assignments, sums, sizes, 1 / (tuning.temperature * spread), log_prior)


def e_step(graph: Graph, mixture: Mixture, tuning: Tuning) -> Tensor:
    """Return each row's likeliest category. A row that is alone in a new one leaves it.

    Labels lie all through a known class and nowhere in a new one, so their number around a row is evidence too. It is
    taken to have a Poisson distribution, with a rate for each category.
    """
    own, density = mixture.assignments, graph.label_density
    open_ = ((own[graph.neighbours] != own[:, None]).any(dim=1) & (graph.labels < 0)).nonzero()[:, 0]
    voters = graph.neighbours[open_]
    options = torch.cat([own[open_, None], own[voters]], dim=1)
    weights = graph.weights[open_] * torch.where(graph.labels[voters] < 0, 1, tuning.label_weight)
    votes = ((options[:, :, None] == options[:, None, 1:]) * weights[:, None]).sum(dim=2)
    rates = (sums_by(own, density, len(mixture.sizes)) / mixture.sizes + density.mean() / 10 + 1e-6)[options]
    logits = mixture.sharpness * cosines_with(graph.rows[open_], F.normalize(mixture.sums), options)
    logits += mixture.log_prior[options] + (votes + 1 / len(mixture.sizes)).log()
    logits += tuning.label_evidence * (density[open_, None] * rates.log() - rates)
    logits[:, 0].masked_fill_(mixture.sizes[options[:, 0]] < 2, -torch.inf)
    return own.index_put((open_,), options.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0])


def fit_mixture(graph: Graph, assignments: Tensor, rounds: int, tuning: Tuning) -> Mixture:
    """Run EM from `assignments`, for at most `rounds` or until no row moves."""
    mixture = m_step(graph.rows, assignments, tuning)
    for _ in range(rounds):
        if torch.equal(assignments := e_step(graph, mixture, tuning), mixture.assignments):
            break
        mixture = m_step(graph.rows, assignments, tuning)
    return mixture
