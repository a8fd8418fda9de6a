"""Spherical k-means of unit rows that are divided among the ranks, in chunks and on their device.

Each rank brings a run of consecutive rows. Only centres' sums and a number for each seeding row cross between ranks.
Every decision rests on values that the ranks share, so the result does not depend on their number, but for rounding.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import progress
from .collectives import ALONE, Ranks

ROUNDS, ROUNDS_BETWEEN_MERGES = 20, 3
LARGE = 2**26  # rows times clusters, past which there is one try, fewer stages of merging, and a sample for seeding
SEEDING_ROWS = 16  # for each cluster of a large problem
SEEDED_SINGLY = 128  # the last centres. Earlier ones come in batches of this fraction of those that are still wanted.
_CELLS = {"cpu": 2**22, "cuda": 2**27}  # of one block of cosines


def _chunks(rows: Tensor, columns: int) -> tuple[Tensor, ...]:
    return tuple(torch.split(rows, _CELLS[rows.device.type] // max(1, columns) + 1))


@dataclass(frozen=True)
class Rows:
    """This rank's rows, which begin at `start` among all ranks' `total`. `tick` hears of every block's cells."""

    own: Tensor
    start: int
    total: int
    ranks: Ranks
    tick: Callable[[int], None] = lambda cells: None

    @classmethod
    def of(cls, own: Tensor, ranks: Ranks = ALONE) -> "Rows":
        counts = ranks.gather(torch.tensor([len(own)], device=own.device), ranks.count).tolist()
        return cls(own, sum(counts[: ranks.index]), sum(counts), ranks)

    def thinned(self, stride: int) -> "Rows":
        """Return every so many rows of all ranks', without a copy."""
        own = self.own[-self.start % stride :: stride]
        return replace(self, own=own, start=-(-self.start // stride), total=-(-self.total // stride))

    def cosines(self, centres: Tensor) -> Iterator[Tensor]:
        """Yield (rows, centres), a chunk of this rank's rows at a time. Each block overwrites the last.

        A new block for each chunk would fragment the heap, since small results are kept between them.
        """
        parts = _chunks(self.own, len(centres))
        block = centres.new_empty(len(parts[0]), len(centres))
        for part in parts:
            yield torch.mm(part, centres.T, out=block[: len(part)])
            self.tick(len(part) * len(centres))

    def nearest(self, centres: Tensor) -> Tensor:
        return torch.cat([block.argmax(dim=1) for block in self.cosines(centres)])

    def joined(self, values: Tensor) -> Tensor:
        """Return all ranks' values, one for each row, on the CPU."""
        return self.ranks.sum(F.pad(values, (self.start, self.total - self.start - len(values)))).cpu()

    def at(self, places: Tensor) -> Tensor:
        """Return the rows at these places among all ranks'."""
        own = places.to(self.own.device) - self.start
        found = self.own.new_zeros(len(own), self.own.shape[1])
        held = ((own >= 0) & (own < len(self.own))).nonzero()[:, 0]
        return self.ranks.sum(found.index_copy_(0, held, self.own[own[held]]))


def _unrivalled(candidates: Tensor, gains: Tensor, distances: Tensor, count: int, ranks: Ranks) -> list[int]:
    """Choose up to `count` candidates by their gains, but none that a chosen one would take from its present centre.

    `gains` are this rank's. One sum joins them and the ranks' shares of the candidates' cosines.
    """
    table, own = candidates.new_zeros(len(candidates) + 1, len(candidates)), ranks.share(len(candidates))
    table[own], table[-1] = candidates[own] @ candidates.T, gains
    table = ranks.sum(table).cpu()
    takes = (1 - table[:-1] <= distances).numpy()
    chosen, taken = list[int](), takes[0] & False
    for candidate in table[-1].argsort(descending=True, stable=True).tolist():
        if not taken[candidate] and len(chosen) < count:
            chosen.append(candidate)
            taken = taken | takes[candidate]
    return chosen


def seed_centres(rows: Rows, centres: Tensor, clusters: int, generator: torch.Generator, power: int = 1) -> Tensor:
    """Add centres by greedy k-means++: of some rows drawn far from the centres so far, take those that help most."""

    def distances_to(others: Tensor) -> Tensor:
        return 1 - torch.cat([block.amax(dim=1) for block in rows.cosines(others)])

    distances = distances_to(centres) if len(centres) else rows.own.new_full((len(rows.own),), 2.0)
    found, wanted = [centres], clusters - len(centres)
    while wanted > 0:
        count, everyones = max(1, wanted // SEEDED_SINGLY), rows.joined(distances)
        drawn = torch.multinomial(
            everyones.clamp_min(1e-9) ** power, count * _candidates(clusters), True, generator=generator
        )
        candidates = rows.at(drawn)
        blocks = zip(rows.cosines(candidates), _chunks(distances, len(drawn)), strict=True)
        gains = candidates.new_zeros(len(candidates))
        for block, part in blocks:
            gains += block.add_(part[:, None] - 1).relu_().sum(dim=0)
        found.append(candidates[_unrivalled(candidates, gains, everyones[drawn], count, rows.ranks)])
        distances, wanted = torch.minimum(distances, distances_to(found[-1])), wanted - len(found[-1])
    return torch.cat(found)


def _candidates(clusters: int) -> int:
    return 4 + 2 * int(math.log(clusters))


def refine(rows: Rows, centres: Tensor, rounds: int = ROUNDS, pinned: Tensor | None = None) -> Tensor:
    """Return each cluster's sum after Lloyd's rounds, which end early if no row moves.

    `pinned` are the sums of rows that stay in the first clusters. An empty cluster keeps its direction.
    """
    before = None
    for _ in range(rounds):
        chosen = rows.nearest(centres)
        if before is not None and not rows.ranks.sum((chosen != before).sum()):
            break
        sums = rows.ranks.sum(torch.zeros_like(centres).index_add_(0, chosen, rows.own))
        if pinned is not None:
            sums[: len(pinned)] += pinned
        sums = torch.where(sums.any(dim=1, keepdim=True), sums, 1e-3 * centres)
        centres, before = F.normalize(sums), chosen
    return sums


def joining_costs(first: Tensor, second: Tensor) -> Tensor:
    """Return what the rows' summed cosines with their centre lose if two clusters are joined, from their sums."""
    left, right = first.square().sum(dim=1, keepdim=True), second.square().sum(dim=1)
    return left.sqrt() + right.sqrt() - torch.addmm(left + right, first, second.T, alpha=2).relu_().sqrt_()


def disjoint_joins(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the joins that can be made at once, the earlier first: no cluster both joins another and is joined."""
    into, grown = dict[int, int](), set[int]()
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        if source not in grown and target not in into:
            into[source] = target
            grown.add(target)
    return sources.new_tensor([*into]), sources.new_tensor([*into.values()])


def _join_cheapest(sums: Tensor, most: int, ranks: Ranks) -> Tensor:
    """Join clusters to their cheapest partners, in up to `most` pairs. Each rank finds the partners of its share."""
    mine = (numbers := torch.arange(len(sums)))[ranks.share(len(sums))].to(sums.device)
    found = sums.new_empty(len(mine)), torch.empty_like(mine)
    for own, cost, partner in zip(*(_chunks(column, len(sums)) for column in (mine, *found)), strict=True):
        torch.min(joining_costs(sums[own], sums).scatter_(1, own[:, None], torch.inf), dim=1, out=(cost, partner))
    costs, partners = (ranks.gather(column, len(sums)).cpu() for column in found)
    costs[(partners[partners] == numbers) & (numbers < partners)] = torch.inf  # two that chose each other are one pair
    cheapest = costs.argsort(stable=True)[:most]
    sources, targets = (ends.to(sums.device) for ends in disjoint_joins(cheapest, partners[cheapest]))
    kept = torch.ones(len(sums), dtype=torch.bool, device=sums.device).index_fill_(0, sources, False).nonzero()[:, 0]
    return sums.index_add(0, targets, sums[sources])[kept]


def _merged(sums: Tensor, clusters: int, ranks: Ranks) -> Tensor:
    """Join the closest until there are `clusters`, by half of the way at a time.

    The parts of a split class offer at least half of the joins that it needs, so no pass must reach for dearer ones.
    """
    while spare := len(sums) - clusters:
        sums = _join_cheapest(sums, -(-spare // 2), ranks)
    return sums


@dataclass(frozen=True)
class Plan:
    """How much care a problem of this size gets."""

    rows: int
    clusters: int
    merging: bool = False

    @property
    def seeds(self) -> int:
        return self.clusters * (1 + self.merging)

    @property
    def large(self) -> bool:
        return self.rows * self.seeds > LARGE

    @property
    def tries(self) -> int:
        return 1 if self.large else 3

    @property
    def stages(self) -> int:
        return self.merging * (4 if self.large else 25)

    @property
    def stride(self) -> int:
        return max(1, self.rows // max(SEEDING_ROWS * self.seeds, LARGE // self.seeds))

    @property
    def cells(self) -> int:
        """The most cosines of a row with a centre that all ranks together compute."""
        seeding = (1 + _candidates(self.seeds)) * self.seeds // self.stride
        merging = self.stages * ROUNDS_BETWEEN_MERGES * (self.seeds + self.clusters) // 2
        return self.tries * self.rows * (seeding + merging + ROUNDS * self.clusters)


def kmeans(
    own: Tensor, clusters: int, seed: int, ranks: Ranks = ALONE, pinned: Tensor | None = None, merging: bool = False
) -> Tensor:
    """Return (clusters, width) unit centres for all ranks' rows, of which `own` are this rank's.

    `pinned` makes it semi-supervised: they are the sums of the labelled rows of the first clusters. `merging`
    starts from twice as many clusters and joins the closest, which keeps small ones. Give only one of the two.
    """
    rows, generator = Rows.of(own, ranks), torch.Generator().manual_seed(seed)
    plan, done, tries = Plan(rows.total, clusters, merging), 0, []
    given = own[:0] if pinned is None else F.normalize(pinned)
    with progress("K-means, in percent", 100) as show:

        def tick(cells: int) -> None:
            nonlocal done
            done += cells * ranks.count
            show(min(99, 1 + 100 * done // (plan.cells + 1)), "")

        rows = replace(rows, tick=tick)
        for _ in range(plan.tries):
            centres = seed_centres(rows.thinned(plan.stride), given, plan.seeds, generator, power=1 + merging)
            while len(centres) > clusters:
                sums = refine(rows, centres, ROUNDS_BETWEEN_MERGES)
                centres = F.normalize(_merged(sums, max(clusters, len(sums) - 1 - clusters // plan.stages), ranks))
            tries.append(refine(rows, centres, ROUNDS, pinned))
    # The fit is the sum of every row's cosine with its centre. A later try must beat an earlier by more than rounding.
    fits = ranks.max(torch.stack([sums.norm(dim=1).double().sum() for sums in tries])).tolist()
    return F.normalize(next(sums for sums, fit in zip(tries, fits, strict=True) if fit >= max(fits) * (1 - 1e-6)))
