"""A simulated person who reviews a task. They are always right, and update after every ten answers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.actions import Change
from taxoscope.discovery.review.questions import next_questions, subject_of
from taxoscope.discovery.review.round import Evidence, Round
from taxoscope.discovery.review.sorting import Sorting
from taxoscope.inference.naming import inherited_names
from taxoscope.methods.survey.categories import survey

from .tasks import Task

BETWEEN_UPDATES = 10


class Answer(NamedTuple):
    change: Change
    presses: int = 1  # of a button, or of a photo to tap it out
    shown: int = 1  # photos to judge. A pair of categories counts as one.


Policy = Callable[[Task, Sorting, list[list[str]]], Answer]


def next_round(task: Task, last: Sorting | None = None) -> Sorting:
    """As `discover` would make it, from the task's labels and the corrections since."""
    own = [task.classes[label] if label >= 0 else "" for label in task.labels]
    given = np.where(last.labelled, np.array(last.names)[last.category], "") if last else np.array(own)
    known, count = sorted({*given.tolist()} - {""}), len(own)
    numbers = {name: number for number, name in enumerate(known)}
    labels, before = torch.tensor([numbers.get(name, -1) for name in given.tolist()]), None
    if last:
        renumbered = [numbers.get(name, len(known) + place) for place, name in enumerate(last.round.names)]
        before = torch.tensor(renumbered)[last.round.category]
    found = survey(task.features, labels, tuple(known), None, None, 0, before)
    number, chances = last.round.number + 1 if last else 1, found.targets.numpy()
    new, kept = chances.shape[1] - len(known), {}
    if last:
        was = np.where(before < len(known), -1, last.round.category)
        kept = inherited_names(chances.argmax(axis=1) - len(known), was, last.round.names, new)
    names = [*known, *(kept.get(place, f"novel-{number}{place:03}") for place in range(new))]
    rows = np.zeros((count, found.memory.rows.shape[1]), np.float32)
    rows[found.counted] = found.memory.rows
    round = Round(
        number=number,
        names=names,
        known=len(known),
        tree=Taxonomy([("root", name) for name in names]),
        paths=list(map(str, range(count))),
        contents=[""] * count,
        own=own,
        labelled=given != "",
        trained_on=np.ones(count, bool),
        category=chances.argmax(axis=1),
        confidence=chances.max(axis=1),
        unfamiliar=np.zeros(count, bool),
        quality=[""] * count,
        copy_of=np.full(count, -1),
        look=lambda: Evidence(rows, chances, {}, []),
    )
    return Sorting(round, last.edits if last else {}, {})


def kinds(task: Task, sorting: Sorting) -> np.ndarray:
    """What a person takes each category for: the class of most of its labels, or else of most of its photos."""
    counts = np.zeros((len(sorting.names), len(task.classes)))
    np.add.at(counts, (sorting.category, task.truth), 1 + 1000 * sorting.labelled)
    return np.where(sorting.sizes > 0, counts.argmax(axis=1), -1)


def _name_for(task: Task, sorting: Sorting, kind: int) -> str | None:
    """Of the largest category of that kind, if there is any."""
    alike = np.flatnonzero(kinds(task, sorting) == kind)
    return sorting.names[alike[sorting.sizes[alike].argmax()]] if len(alike) else None


def by_questions(task: Task, sorting: Sorting, asked: list[list[str]], most_odd: float = 0.5) -> Answer:
    """They tap out a group's odd photos, unless those are over `most_odd` of it. Then they call it mixed."""
    if not (queue := next_questions(sorting, asked)):
        return Answer(Change(""), 0, 0)
    if (question := queue[0]).kind == "same":
        names = [sorting.names[number] for number in question.categories]
        first, second = kinds(task, sorting)[question.categories]
        return Answer(actions.rename(sorting, *names) if first == second else actions.keep_apart(sorting, names))
    photos = np.array(question.photos)
    odd = task.truth[photos] != (kind := np.bincount(task.truth[photos]).argmax())
    if odd.mean() > most_odd:
        return Answer(Change("", asked=subject_of(sorting, question.photos, [])), 1, len(photos))
    change = actions.move(sorting, photos[~odd].tolist(), _name_for(task, sorting, kind), photos[odd].tolist())
    return Answer(change, 1 + int(odd.sum()), len(photos))


def _labelling(task: Task, sorting: Sorting, ranks: np.ndarray) -> Answer:
    photo = int(np.where(sorting.labelled, np.inf, ranks).argmin())
    return Answer(actions.move(sorting, [photo], _name_for(task, sorting, task.truth[photo])))


def at_random(task: Task, sorting: Sorting, _: list[list[str]]) -> Answer:
    return _labelling(task, sorting, np.random.default_rng(0).random(len(task.truth)))


def least_sure_first(task: Task, sorting: Sorting, _: list[list[str]]) -> Answer:
    return _labelling(task, sorting, sorting.confidence)


def reviewing(task: Task, sorting: Sorting, policy: Policy, answers: int) -> Iterator[tuple[Answer, Sorting]]:
    """Each answer, and how the photos stand after it."""
    asked: list[list[str]] = []
    for answered in range(1, answers + 1):
        answer = policy(task, sorting, asked)
        sorting, asked = Sorting(sorting.round, sorting.edits | answer.change.edits, {}), [*asked, answer.change.asked]
        sorting = sorting if answered % BETWEEN_UPDATES else next_round(task, sorting)
        yield answer, sorting
