"""How many common categories there are. Each mixture on the way down is scored, and the known classes set the scale."""

import math

import torch
from torch import Tensor

from ...kernels.neighbours import nearest
from .metric import sums_by
from .mixture import Mixture, Mixtures, looseness
from .strays import find_strays

# Of the terms in `evidence`, so that a score is a log-probability. `python -m benchmarks.counting` fits them.
WEIGHTS = {
    "categories": -2.07,
    "none_new": 1.02,
    "log_new": -2.01,
    "size_fit": 0.06,
    "purity": 1.1,
    "cohesion": 1.16,
    "log_size": 0.29,
    "crossing": 0.51,
    "tightness": 0.65,
}
PER_CATEGORY = 80  # the most images that a count looks at, which is as many as the weights were fitted for
FEWEST = 6  # unlabelled images for each new category, at the start of a search
NEIGHBOURS = 5
Curve = dict[int, float]  # the probability of each count


def evidence(rows: Tensor, labels: Tensor, path: list[Mixture], known: int) -> Tensor:
    """(mixtures, terms), in the order of `WEIGHTS`."""
    neighbours, floor = nearest(rows, NEIGHBOURS), 0.02 * looseness(rows, labels)
    # The size of a typical category: between the known classes' own, and the whole set's if half were known.
    own = path[len(path) // 2].choices.bincount(minlength=known)[:known].float().mean()
    typical = math.sqrt(own * len(rows) / (1.7 * known))
    table = []
    for mixture in path:
        count, choices = len(mixture.sums), mixture.choices
        sizes = choices.bincount(minlength=count).clamp_min(1).float()
        lengths, logs = sums_by(choices, rows, count).norm(dim=1), sizes.log()
        spread = math.hypot(logs.std(correction=0), 0.1)
        crossing = (choices[neighbours] != choices[:, None]).float().mean(dim=1)
        terms = {
            "categories": count,
            "none_new": count == known,
            "log_new": math.log(count - known + 1),
            "size_fit": torch.distributions.StudentT(4, logs.mean(), spread).log_prob(logs).sum(),
            "purity": ((1 - crossing) / sizes[choices]).sum(),
            "cohesion": 10 * lengths.sum() / typical,
            "log_size": count * math.log(min(max(typical, 15), 120) / 50),
            "crossing": crossing.sum() / typical,
            "tightness": -(sizes * (1 + floor - lengths / sizes).log()).sum() / typical,
        }
        table.append([float(terms[name]) for name in WEIGHTS])
    return torch.tensor(table, dtype=torch.float64)


def search_start(known: int, unlabelled: int, expected: int) -> int:
    return known + min(unlabelled, max(1, unlabelled // FEWEST), max(2 * known + 10, 2 * expected - known))


def _sample(labels: Tensor, most: int, known: int, seed: int) -> Tensor:
    """About `most` rows, with the first label of each class among them."""
    kept = torch.rand(len(labels), generator=torch.Generator().manual_seed(seed)) < most / len(labels)
    for label in range(known):
        kept[(labels == label).nonzero()[:3, 0]] = True
    kept[(labels < 0).nonzero()[:FEWEST, 0]] = True
    return kept


def _search(rows: Tensor, labels: Tensor, known: int, seed: int) -> tuple[list[Mixture], Tensor]:
    """A path and its probabilities. It is run again, from higher up and on more images, while the peak is high."""
    expected = 2 * known
    while True:
        kept = _sample(labels, PER_CATEGORY * max(expected, 15), known, seed)
        start = search_start(known, int((labels[kept] < 0).sum()), expected)
        path = list(Mixtures(rows[kept], labels[kept], known).path(start, start, seed))
        weights = torch.tensor(list(WEIGHTS.values()), dtype=torch.float64)
        probabilities = (evidence(rows[kept], labels[kept], path, known) @ weights).softmax(dim=0)
        found = len(path[int(probabilities.argmax())].sums)
        exhausted = kept.all() and start == search_start(known, int((labels < 0).sum()), found)
        if found <= 1.25 * expected or exhausted:
            return path, probabilities
        expected = found


def _fit(
    rows: Tensor, labels: Tensor, known: int, told: int | None, seed: int, curve: Curve | None
) -> tuple[Mixture, Curve]:
    mixtures, mixture = Mixtures(rows, labels, known), None
    if curve is None or not told:
        path, probabilities = _search(rows, labels, known, seed)
        mixture = path[int(probabilities.argmax())]
        curve = {len(found.sums): p for found, p in zip(path, probabilities.tolist(), strict=True)}
    wanted = told or max(curve, key=lambda count: curve[count])
    if mixture is None or wanted != len(mixture.sums) or len(mixture.choices) < len(rows):
        start = max(wanted, search_start(known, int((labels < 0).sum()), wanted))
        mixture = next(found for found in mixtures.path(start, wanted, seed) if len(found.sums) == wanted)
    return mixtures.settle(mixture), curve


def _fit_without(
    strays: list[int], rows: Tensor, labels: Tensor, known: int, told: int | None, seed: int
) -> tuple[Mixture, Curve]:
    """Then add them as categories that hold their own labelled images alone."""
    apart, rest = torch.tensor(strays), torch.tensor([label for label in range(known) if label not in strays])
    kept, extra = ~torch.isin(labels, apart), len(strays)
    renumbered = torch.where(labels < 0, labels, torch.searchsorted(rest, labels))[kept]
    mixture, curve = _fit(rows[kept], renumbered, len(rest), told and told - extra, seed, None)
    places = torch.cat([rest, torch.arange(known, len(mixture.sums) + extra)])
    sums = sums_by(labels[~kept], rows[~kept], len(places) + extra).index_copy_(0, places, mixture.sums)
    sizes = torch.full((len(sums),), 0.5).index_copy_(0, places, mixture.sizes)
    choices = labels.index_put((kept,), places[mixture.choices])
    return Mixture(sums, sizes, choices, mixture.power), {count + extra: p for count, p in curve.items()}


def fit_mixture(
    rows: Tensor, labels: Tensor, known: int, told: int | None, seed: int, curve: Curve | None = None
) -> tuple[Mixture, Curve, list[int]]:
    """Of as many categories as are told or likeliest, with the probabilities of all counts, and the stray classes.

    A `curve` that is known already saves the search.
    """
    (mixture, curve), strays = _fit(rows, labels, known, told, seed, curve), list[int]()
    while (more := find_strays(rows, labels, mixture, known)) and len(strays + more) < known:
        strays = sorted(strays + more)
        mixture, curve = _fit_without(strays, rows, labels, known, told, seed)
    return mixture, curve, strays
