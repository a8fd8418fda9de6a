"""The next best questions: those whose answers are expected to put most photos right."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from ...data.ids import Ids
from ...methods.survey.mixing import centres_of
from .sorting import Sorting

# Of the terms below, so that their sums are log-odds. `python -m benchmarks.questions ... fit` fits them.
ONE_KIND = {
    "constant": 5.71,
    "size": -0.67,
    "loosest": 0.8,
    "loose": -2.52,
    "doubt": -4.47,
    "worst": -3.73,
    "mixed": -0.57,
    "gap": 0.49,
}
MISPLACED = {
    "constant": -5.35,
    "size": -0.25,
    "loosest": -1.39,
    "loose": 1.13,
    "doubt": 6.73,
    "worst": -0.89,
    "mixed": 1.77,
    "gap": 0.41,
}
SAME = {"constant": -1.93, "near": 3.17, "crossing": 4.82, "both_new": 1.37, "smaller": -1.1}
SIZES = (1, 2, 3, 5, 8, 12, 18)  # of a group, all of which is shown
SEEDS = 2000  # the most doubtful photos, around which groups are looked for
QUEUE = 10


class Question(NamedTuple):
    kind: Literal["photo", "group", "same"]
    photos: list[int]
    categories: list[int]  # that the photos are in
    worth: float  # photos that the answer is expected to put right


def _usual_distance(sorting: Sorting) -> tuple[np.ndarray, float]:
    """The categories' centres, and how far a photo usually is from its own."""
    seen = sorting.round.surveyed
    rows, category = sorting.round.evidence.rows[seen], sorting.category[seen]
    centres = centres_of(rows, category, len(sorting.names))
    return centres, max(1e-3, float(np.median(1 - (rows * centres[category]).sum(axis=1))))


def groups(sorting: Sorting) -> Iterator[tuple[Ids, np.ndarray]]:
    """Doubtful photos, each with its nearest in the same category: (groups, size) ids, and (groups, terms)."""
    round, (centres, usual) = sorting.round, _usual_distance(sorting)
    free = np.flatnonzero(round.surveyed & round.sound & ~sorting.labelled)
    seeds = free[sorting.confidence[free].argsort(kind="stable")[:SEEDS]]
    for category in np.unique(sorting.category[seeds]).tolist():
        members, own = (ids[sorting.category[ids] == category] for ids in (free, seeds))
        cosines = round.evidence.rows[own] @ round.evidence.rows[members].T + (own[:, None] == members)
        nearest = members[(-cosines).argsort(axis=1, kind="stable")[:, : SIZES[-1]]]
        for size in (size for size in SIZES if size <= nearest.shape[1]):
            rows, doubt = round.evidence.rows[ids := nearest[:, :size]], 1 - sorting.confidence[ids]
            apart = (1 - rows @ rows.transpose(0, 2, 1)).sum(axis=2) / max(1, size - 1) / usual
            terms = {
                "constant": np.ones(len(ids)),
                "size": np.full(len(ids), np.log(size)),
                "loosest": np.log1p(apart.max(axis=1).clip(0)),
                "loose": np.log1p(apart.mean(axis=1).clip(0)),
                "doubt": np.sqrt(doubt).mean(axis=1),
                "worst": doubt.max(axis=1) - doubt.min(axis=1),
                "mixed": round.mixed[round.category[ids[:, 0]]],
                "gap": np.log1p((1 - rows @ centres[category]).mean(axis=1).clip(0) / usual),
            }
            yield ids, np.stack([terms[name] for name in ONE_KIND], axis=1)


def pairs(sorting: Sorting) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each unnamed category with the two that are most like it, and their terms."""
    (centres, usual), present = _usual_distance(sorting), np.flatnonzero(sorting.sizes)
    for category in filter(sorting.is_unnamed, map(int, present)):
        others = present[present != category]
        chances = sorting.round.evidence.chances[sorting.category == category].astype(np.float32).sum(axis=0)
        chances = np.bincount(sorting.became, chances, len(sorting.names))
        for other in others[(-centres[others] @ centres[category]).argsort()[:2]].tolist():
            terms = {
                "constant": 1,
                "near": -np.log(max(1e-3, 1 - centres[other] @ centres[category]) / usual),
                "crossing": np.sqrt(chances[other] / max(1, chances.sum())),
                "both_new": sorting.is_unnamed(other),
                "smaller": np.log(sorting.sizes[[category, other]].min() / np.median(sorting.sizes[present])),
            }
            yield [category, other], np.array([terms[name] for name in SAME])


def _candidates(sorting: Sorting) -> Iterator[Question]:
    for ids, terms in groups(sorting):
        one_kind = expit(terms @ list(ONE_KIND.values())) if (size := ids.shape[1]) > 1 else 1
        worth = size * one_kind * expit(terms @ list(MISPLACED.values()))
        for best in (-worth).argsort()[: 3 * QUEUE].tolist():
            category = int(sorting.category[ids[best, 0]])
            yield Question("group" if size > 1 else "photo", ids[best].tolist(), [category], float(worth[best]))
    for both, terms in pairs(sorting):
        yield Question("same", [], both, float(sorting.sizes[both].min() * expit(terms @ list(SAME.values()))))


def subject_of(sorting: Sorting, photos: Sequence[int], categories: Sequence[int]) -> list[str]:
    """What a question is remembered by, from round to round."""
    return sorted([sorting.round.key(image)[0] for image in photos] or [sorting.names[number] for number in categories])


def next_questions(sorting: Sorting, asked: Sequence[Sequence[str]]) -> list[Question]:
    """No two share a photo or a pair, and none repeats most of what was `asked` and brought no label."""
    queue, taken, settled = list[Question](), set[str](), [set(subject) for subject in asked if subject]
    for question in sorted(_candidates(sorting), key=lambda question: -question.worth):
        subject = set(subject_of(sorting, question.photos, question.categories))
        if taken.isdisjoint(subject) and not any(2 * len(subject & earlier) > len(earlier) for earlier in settled):
            queue.append(question)
            taken |= subject
            if len(queue) == QUEUE:
                break
    return queue
