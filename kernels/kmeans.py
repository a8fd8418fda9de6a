"""k-means on unit vectors, with some rows' clusters given."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_ROUNDS, _RESTARTS = 20, 3


def seed_centres(free: Tensor, centres: Tensor, clusters: int, generator: torch.Generator, power: int = 1) -> Tensor:
    """Greedy k-means++: of a few rows drawn far from the centres so far, add the one that helps most."""
    distances = 1 - (free @ centres.T).amax(dim=1) if len(centres) else free.new_full((len(free),), 2.0)
    for _ in range(clusters - len(centres)):
        drawn = torch.multinomial(
            distances.clamp_min(1e-9) ** power, 4 + 2 * int(math.log(clusters)), True, generator=generator
        )
        after = torch.minimum(distances, 1 - free[drawn] @ free.T)
        best = after.sum(dim=1).argmin()
        centres, distances = torch.cat([centres, free[drawn[best]][None]]), after[best]
    return centres


def semi_supervised_kmeans(
    labelled: Tensor, labels: Tensor, free: Tensor, known: int, clusters: int, seed: int
) -> Tensor:
    """Unit centres, on the CPU. The `labelled` rows stay in the first `known` clusters, and `free` rows move."""
    generator = torch.Generator().manual_seed(seed)
    pinned = labelled.new_zeros(clusters, labelled.shape[1]).index_add_(0, labels, labelled)
    tries = []
    for _ in range(_RESTARTS):
        centres = seed_centres(free, F.normalize(pinned[:known]), clusters, generator)
        for _ in range(_ROUNDS):
            sums = pinned.index_add(0, (free @ centres.T).argmax(dim=1), free)
            centres = torch.where(sums.any(dim=1, keepdim=True), F.normalize(sums), centres)
        tries.append((float(sums.norm(dim=1).sum()), centres))  # the sum of every row's cosine with its centre
    return max(tries, key=lambda found: found[0])[1]


def merged_kmeans(rows: Tensor, clusters: int, seed: int) -> Tensor:
    """Unit centres, on the CPU. It starts from twice as many and joins the closest, which keeps small clusters."""
    generator, tries = torch.Generator().manual_seed(seed), []
    for _ in range(_RESTARTS):
        centres = seed_centres(rows, rows[:0], 2 * clusters, generator, power=2)
        while True:
            for _ in range(3 if (spare := len(centres) - clusters) else _ROUNDS):
                sums = (1e-3 * centres).index_add_(0, (rows @ centres.T).argmax(dim=1), rows)
                centres = F.normalize(sums)
            if not spare:
                break
            for _ in range(min(spare, 1 + clusters // 25)):
                sums = _with_closest_joined(sums)
            centres = F.normalize(sums)
        tries.append((float(sums.norm(dim=1).sum()), centres))
    return max(tries, key=lambda found: found[0])[1]


def joining_costs(sums: Tensor) -> Tensor:
    """For each pair of clusters, what their rows' summed cosines with their centre lose if they are joined."""
    squares = (products := sums @ sums.T).diagonal()
    return squares.sqrt()[:, None] + squares.sqrt() - (squares[:, None] + squares + 2 * products).relu().sqrt()


def _with_closest_joined(sums: Tensor) -> Tensor:
    first, second = divmod(int(joining_costs(sums).fill_diagonal_(torch.inf).argmin()), len(sums))
    return sums.index_add(0, torch.tensor([first]), sums[second, None])[torch.arange(len(sums)) != second]
