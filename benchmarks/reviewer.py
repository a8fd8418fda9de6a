"""A simulated person who reviews a task. They are always right, and update after every ten answers."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from taxoscope.discovery.annotations.anchors import choose_anchors
from taxoscope.discovery.annotations.events import Event
from taxoscope.discovery.annotations.replay import Assignments, replay
from taxoscope.discovery.annotations.round import Round
from taxoscope.discovery.annotations.statements import Statements
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.actions import Change
from taxoscope.discovery.review.questions import next_questions, subject_of
from taxoscope.inference.naming import inherited_names
from taxoscope.methods.clustering.pipeline import cluster
from taxoscope.records.round_files import Inputs, ModelAnswers
from taxoscope.records.rounds import DiscoveryRun

from .tasks import Task

BETWEEN_UPDATES = 10


class Answer(NamedTuple):
    change: Change
    presses: int = 1  # of a button, or of a photo to tap it out
    shown: int = 1  # photos to judge. A pair of categories counts as one.


Policy = Callable[[Task, Assignments, list[list[str]]], Answer]


def next_round(task: Task, last: Assignments | None = None) -> Assignments:
    """As `discover` would make it, from the task's labels and the corrections since."""
    own, events = [task.classes[label] if label >= 0 else "" for label in task.labels], last.said.events if last else []
    count, said = len(own), Statements(events)
    paths = list(map(str, range(count)))
    given = [said.labels.get(path, label) for path, label in zip(paths, own, strict=True)]
    anchors = {int(path): id for path, id in choose_anchors(last, set(paths)).items()} if last else {}
    ids = {said.name(id): id for id in sorted({*given, *anchors.values()} - {""})}
    known = sorted(ids)
    numbers = {name: number for number, name in enumerate(known)}
    labels = torch.tensor([numbers.get(said.name(anchors.get(image, id)), -1) for image, id in enumerate(given)])
    found, number = cluster(task.features, labels), last.round.number + 1 if last else 1
    ranked, chances = found.ranked.numpy(), found.chances.numpy()
    new, kept = len(found.head.prototypes) - len(known), {}
    if last:
        unnamed = np.array([-1 if name in numbers else place for place, name in enumerate(last.names)])
        kept = inherited_names(ranked[:, 0] - len(known), unnamed[last.became[last.round.issued]], last.names, new)
    names = [*known, *(kept.get(place, f"novel-{number}{place:03}") for place in range(new))]
    rows = np.zeros((count, found.memory.rows.shape[1]), np.float32)
    rows[found.counted] = found.memory.rows
    nothing = np.zeros(count, int)
    model = ModelAnswers(
        *map(np.array, ([ids.get(name, name) for name in names], names, [np.nan] * len(names))),
        edges=np.array([("root", name) for name in names]),
        hidden=nothing > 0,
        category=ranked[:, 0],
        confidence=chances.max(axis=1),
        node=nothing,
        unfamiliar=nothing,
        quality=np.full(count, ""),
        copy_of=nothing - 1,
        ranked=ranked,
        chances=chances,
        doubts=np.zeros((0, 3)),
        knows_labels=np.array(True),
    )
    inputs = Inputs(
        round=number, paths=paths, trained_on=count, contents=paths, own=own, labels=given, anchors=anchors, ids=ids
    )
    round = Round(DiscoveryRun(Path()), inputs, model, lambda: rows)
    return replay(round, [*events, Event(origin="round", round=number, categories=round.ids)])


def kinds(task: Task, current: Assignments) -> np.ndarray:
    """What a person takes each category for: the class of most of its labels, or else of most of its photos."""
    counts = np.zeros((len(current.names), len(task.classes)))
    np.add.at(counts, (current.category, task.truth), 1 + 1000 * current.labelled)
    return np.where(current.sizes > 0, counts.argmax(axis=1), -1)


def _name_for(task: Task, current: Assignments, kind: int) -> str | None:
    """Of the largest category of that kind, if there is any."""
    alike = np.flatnonzero(kinds(task, current) == kind)
    return current.names[alike[current.sizes[alike].argmax()]] if len(alike) else None


def by_questions(task: Task, current: Assignments, asked: list[list[str]], most_odd: float = 0.5) -> Answer:
    """They tap out a group's odd photos, unless those are over `most_odd` of it. Then they call it mixed."""
    if not (queue := next_questions(current, asked)):
        return Answer(Change(Event()), 0, 0)
    if (question := queue[0]).kind == "same":
        names = [current.names[number] for number in question.categories]
        first, second = kinds(task, current)[question.categories]
        return Answer(actions.rename(current, *names) if first == second else actions.keep_apart(current, names))
    photos = np.array(question.photos)
    odd = task.truth[photos] != (kind := np.bincount(task.truth[photos]).argmax())
    if odd.mean() > most_odd:
        return Answer(Change(Event(asked=subject_of(current, question.photos, []))), 1, len(photos))
    change = actions.move(current, photos[~odd].tolist(), _name_for(task, current, kind), photos[odd].tolist())
    return Answer(change, 1 + int(odd.sum()), len(photos))


def _labelling(task: Task, current: Assignments, ranks: np.ndarray) -> Answer:
    photo = int(np.where(current.labelled, np.inf, ranks).argmin())
    return Answer(actions.move(current, [photo], _name_for(task, current, task.truth[photo])))


def at_random(task: Task, current: Assignments, _: list[list[str]]) -> Answer:
    return _labelling(task, current, np.random.default_rng(0).random(len(task.truth)))


def least_sure_first(task: Task, current: Assignments, _: list[list[str]]) -> Answer:
    return _labelling(task, current, current.confidence)


def reviewing(task: Task, current: Assignments, policy: Policy, answers: int) -> Iterator[tuple[Answer, Assignments]]:
    """Each answer, and how the photos stand after it."""
    for answered in range(1, answers + 1):
        answer = policy(task, current, current.said.asked)
        current = replay(current.round, [*current.said.events, answer.change.event])
        current = current if answered % BETWEEN_UPDATES else next_round(task, current)
        yield answer, current
