"""Guessing an image's category, by a linear classifier and the votes of its neighbours in a reference sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.collectives import ALONE, Ranks

VOTERS, VOTING_ROUNDS = 10, 3
_CELLS = 2**22  # of one block of logits


class Guesses(NamedTuple):
    choices: Tensor  # each row's label, or else its likeliest category
    chances: Tensor  # the probability of that


class Guesser(NamedTuple):
    weights: Tensor
    log_prior: Tensor
    voters: Guesses | None = None  # those of the reference sample

    def guess(self, rows: Tensor, labels: Tensor, neighbours: Tensor) -> Guesses:
        """`neighbours` are each row's in the reference sample, the nearest first."""
        size, found = _CELLS // len(self.weights) + 1, []
        for part, near in zip(rows.split(size), neighbours[:, :VOTERS].split(size), strict=True):
            logits = torch.addmm(self.log_prior, part, self.weights.T)
            if self.voters:
                votes = torch.zeros_like(logits).scatter_add_(1, self.voters.choices[near], self.voters.chances[near])
                logits += (votes + 0.1).log()
            found.append(logits.softmax(dim=1).max(dim=1))
        chances, choices = map(torch.cat, zip(*found, strict=True))
        return Guesses(torch.where(labels < 0, choices, labels), chances.masked_fill(labels >= 0, 1))

    def with_voters(self, rows: Tensor, labels: Tensor, neighbours: Tensor, ranks: Ranks = ALONE) -> "Guesser":
        """Let the reference sample vote among itself, in all rounds but the last. Each rank guesses for its share."""
        guesser, own = self, ranks.share(len(rows))
        for _ in range(VOTING_ROUNDS):
            found = guesser.guess(rows[own], labels[own], neighbours[own])
            guesser = self._replace(voters=Guesses(*(ranks.gather(part, len(rows)) for part in found)))
        return guesser
