"""An image's category, and the chance that it belongs with most of that category."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .memory import Memory, Recall, recall

# Of the terms in `terms`, so that their sum is log-odds. `python -m benchmarks.weights` fits them.
WEIGHTS = {
    "constant": -4.89,
    "lead": 0.47,
    "gap": 0.97,
    "votes": 1.19,
    "strangeness": 0.05,
    "beyond_limit": -2.58,
    "outlying": -0.98,
    "with_most": 1.01,
    "away_from_labels": -1.19,
    "oversize": -0.84,
    "new": -0.22,
    "size": 0.25,
    "spread": -0.11,
    "cohesion": 3.26,
}
UNFAMILIAR_AT_MOST = 0.49  # the confidence of an image that fits no category


class Verdict(NamedTuple):
    logits: Tensor  # (images, categories). The likeliest category's probability is its confidence.
    unfamiliar: Tensor


def _with_votes(logits: Tensor, near: Recall) -> tuple[Tensor, Tensor]:
    """The logits with the neighbours' say, and the chosen category as a mask."""
    logits = logits + (near.votes + 1 / logits.shape[1]).log()
    chosen = torch.where(near.held < 0, logits.argmax(dim=1), near.held)
    return logits, F.one_hot(chosen, logits.shape[1]) > 0


def terms(memory: Memory, near: Recall, logits: Tensor, cosines: Tensor) -> tuple[Tensor, Tensor]:
    """(images, terms) in the order of `WEIGHTS`, and the chosen categories. `cosines` are with the prototypes."""
    logits, chosen = _with_votes(logits, near)

    def own(values: Tensor) -> Tensor:
        return torch.where(chosen, values, 0).sum(dim=1)

    lead = own(logits) - logits.masked_fill(chosen, -1e4).logsumexp(dim=1)
    new, size, spread, cohesion, oversize = (chosen.float() @ memory.traits).unbind(dim=1)
    distance, rival = (1 - own(cosines)).clamp_min(1e-6), 1 - cosines.masked_fill(chosen, -1).amax(dim=1)
    with_most, away = (near.weights[..., None] * memory.support[near.neighbours]).sum(dim=1).unbind(dim=1)
    strangeness = (near.strangeness / memory.limit).log()
    values = {
        "constant": torch.ones_like(lead),
        "lead": lead.clamp(0.0, 30.0).log1p(),
        "gap": (rival.clamp_min(1e-6) / distance).log().clamp(-1.0, 3.0),
        "votes": own(near.votes),
        "strangeness": strangeness.clamp(-1.5, 0.0),
        "beyond_limit": strangeness.relu(),
        "outlying": (distance / spread).log().clamp(-1.0, 2.0),
        "with_most": with_most,
        "away_from_labels": away,
        "oversize": oversize,
        "new": new,
        "size": size.log().clamp_max(4.0),
        "spread": (spread / memory.traits[:, 2].mean()).log().clamp(-1.5, 1.5),
        "cohesion": cohesion,
    }
    return torch.stack([values[name] for name in WEIGHTS], dim=1), chosen


def judge(memory: Memory, rows: Tensor, logits: Tensor, cosines: Tensor) -> Verdict:
    """The other categories share what the chosen one lacks by their logits, but none may overtake it."""
    near, count = recall(memory, rows), logits.shape[1]
    table, chosen = terms(memory, near, logits, cosines)
    unfamiliar = near.strangeness > memory.limit
    if count == 1:
        return Verdict(logits, unfamiliar)
    confidence = (table @ table.new_tensor(list(WEIGHTS.values()))).sigmoid()
    confidence = torch.where(unfamiliar, confidence.clamp_max(UNFAMILIAR_AT_MOST), confidence)
    confidence = confidence.clamp(1.01 / count, 1 - 1e-4)[:, None]
    shares, even = _with_votes(logits, near)[0].masked_fill(chosen, -1e4).softmax(dim=1), 1 / (count - 1)
    room = (0.995 * confidence / (1 - confidence) - even) / (shares.amax(dim=1, keepdim=True) - even).clamp_min(1e-6)
    others = (1 - confidence) * (even + room.clamp(0.0, 1.0) * (shares - even))
    return Verdict(torch.where(chosen, confidence, others).clamp_min(1e-12).log(), unfamiliar)
