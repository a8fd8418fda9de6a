"""The next best questions: those whose answers are expected to put most photos right."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..annotations.replay import Assignments
from .groups import groups
from .pairs import pairs

QUEUE = 10


class Question(NamedTuple):
    kind: Literal["photo", "group", "same"]
    photos: list[int]
    categories: list[int]  # that the photos are in
    worth: float  # photos that the answer is expected to put right, for its effort
    name: str = ""  # that is suggested for both of a pair


def _candidates(current: Assignments) -> Iterator[Question]:
    holders = {name: number for name, number in current.numbers.items() if current.sizes[number]}
    for category, ((name, *_), *_) in current.suggestions.items():
        if (other := holders.setdefault(name, category)) != category:
            yield Question("same", [], [category, other], math.inf, name)
    for found in groups(current):
        kind: Literal["photo", "group"] = "group" if found.photos.shape[1] > 1 else "photo"
        for photos, worth in zip(found.photos.tolist(), found.worth.tolist(), strict=True):
            yield Question(kind, photos, [found.category], worth)
    for pair in pairs(current):
        yield Question("same", [], pair.categories, pair.worth)


def subject_of(current: Assignments, photos: Sequence[int], categories: Sequence[int]) -> list[str]:
    """What a question is remembered by, from round to round."""
    return sorted(
        [current.round.inputs.contents[image] for image in photos] or [current.names[number] for number in categories]
    )


def next_questions(current: Assignments, asked: Sequence[Sequence[str]]) -> list[Question]:
    """No two share a photo or a pair, and none repeats most of what was `asked` and brought no label."""
    queue, taken, settled = list[Question](), set[str](), [set(subject) for subject in asked if subject]
    for question in sorted(_candidates(current), key=lambda question: -question.worth):
        subject = set(subject_of(current, question.photos, question.categories))
        if taken.isdisjoint(subject) and not any(2 * len(subject & earlier) > len(earlier) for earlier in settled):
            queue.append(question)
            taken |= subject
            if len(queue) == QUEUE:
                break
    return queue
