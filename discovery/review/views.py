"""What the page is told, as JSON. Names are only ever values."""

from typing import Any

import numpy as np

from ...data.ids import Ids
from ...inference.mixed import MIXED
from ...inference.self_check import verdict
from ..annotations.replay import Assignments
from . import actions
from .pictures import original
from .questions import Question, next_questions
from .session import ReviewSession

PAGE, NEAREST, SAMPLE, PART = 96, 6, 8, 16  # photos
Json = dict[str, Any]


def tiles(current: Assignments, images: Ids | list[int]) -> list[Json]:
    model = current.round.model

    def flag(image: int) -> str:
        unfamiliar = model.unfamiliar[image] > 0 and not current.labelled[image]
        return str(model.quality[image]) or (
            "copy" if model.copy_of[image] >= 0 else "unfamiliar" if unfamiliar else ""
        )

    return [
        {
            "id": image,
            "path": current.paths[image],
            "category": current.names[current.category[image]],
            "confidence": float(current.confidence[image]),
            "labelled": bool(current.labelled[image]),
            "source": "user" if current.labelled[image] else "model",
            "flag": flag(image),
        }
        for image in map(int, images)
    ]


def _on_top(current: Assignments, stack: list[int]) -> Json | None:
    return {"entry": stack[-1], "text": current.said.events[stack[-1] - 1].text} if stack else None


def overview(session: ReviewSession) -> Json:
    current, round, tree = session.current, session.current.round, session.current.tree
    doubtful = np.bincount(current.category[(current.confidence < 0.9) & round.sound], minlength=len(current.names))
    mixed = set(current.became[round.mixed >= MIXED].tolist())
    placed = {
        name: chance for name, chance in zip(round.names, round.model.placed.tolist(), strict=True) if chance >= 0
    }
    categories = [
        {
            "name": name,
            "size": int(current.sizes[number]),
            "labels": int(current.labels[number]),
            "new": current.is_new(number),
            "doubtful": int(doubtful[number]),
            "mixed": number in mixed,
            "placed": None if name in current.moves else placed.get(name),
            "suggestions": [own._asdict() for own in current.suggestions.get(number, ())],
        }
        for number, name in enumerate(current.names)
        if current.sizes[number]
    ]
    return {
        "title": session.folder.name,
        "stamp": session.stamp,
        "pictures": session.pictures,
        "round": round.number,
        "photos": len(round.paths),
        "range": session.estimate["range"],
        "check": verdict(session.estimate),
        "categories": categories,
        "root": tree.names[0],
        "edges": [
            edge for edge in tree.edges if edge[1] not in current.numbers or current.sizes[current.numbers[edge[1]]]
        ],
        "doubted": len(current.doubts),
        "pending": current.pending,
        "undo": _on_top(current, current.said.done),
        "redo": _on_top(current, current.said.undone),
        "update": session.update and session.update.describe(),
        "changes": session.changes,
    }


def listed(session: ReviewSession, category: str | None, view: str) -> Ids:
    current = session.current
    if category is not None:
        return current.members(current.numbers.get(category, -1))
    if view in ("changed", "labels"):
        return np.array(list(session.changed if view == "changed" else current.doubts), np.int64)
    open_ = np.flatnonzero(~current.labelled & current.round.sound)
    return open_[current.confidence[open_].argsort(kind="stable")]


def _nearest_labelled(current: Assignments, image: int) -> Ids:
    """For a doubted label, they are the evidence against it: other classes' photos, the suggested one's first."""
    (labelled, rows), round = current.labelled_rows, current.round
    ranked = labelled[(rows @ -round.features[image]).argsort()]
    ranked = ranked[ranked != image]
    if image in current.doubts:
        ranked = ranked[current.category[ranked] != current.category[image]]
        ranked = ranked[(current.category[ranked] != current.doubts[image][0]).argsort(kind="stable")]
    nearest: Ids = ranked[: NEAREST * bool(round.clustered[image])]
    return nearest


def details(session: ReviewSession, image: int) -> Json:
    current, copy_of = session.current, int(session.current.round.model.copy_of[image])
    others = [(n, chance) for n, chance in current.alternatives(image) if n != current.category[image]]
    if doubt := current.doubts.get(image):
        others = [doubt, *((n, min(chance, 1 - doubt[1])) for n, chance in others if n != doubt[0])]
    return tiles(current, [image])[0] | {
        **({"was": session.changed[image]} if image in session.changed else {}),
        "copy_of": current.paths[copy_of] if copy_of >= 0 else None,
        "doubted": doubt is not None,
        "alternatives": [{"name": current.names[n], "chance": p} for n, p in others[:3] if p >= 0.005],
        "nearest": tiles(current, _nearest_labelled(current, copy_of if copy_of >= 0 else image)),
        "missing": original(session.folder, current, image) is None,
    }


def parts(current: Assignments, category: str) -> Json:
    staying, leaving = actions.two_parts(current, category)
    return {
        "staying": tiles(current, staying[:PART]),
        "leaving": tiles(current, leaving[:PART]),
        "size": len(leaving),
    }


def _examples(current: Assignments, category: int, count: int) -> Json:
    members = current.members(category)
    surest = members[current.round.sound[members] | current.labelled[members]][::-1]
    return {"name": current.names[category], "size": len(members), "photos": tiles(current, surest[:count])}


def _posed(current: Assignments, question: Question) -> Json:
    if question.kind == "same":
        sides = [_examples(current, number, SAMPLE) for number in question.categories]
        return {"kind": "same", "categories": sides, "name": question.name}
    chances = current.chances(np.array(question.photos)).sum(axis=0)
    likeliest = [number for number in (-chances).argsort().tolist() if current.sizes[number] and chances[number]][:3]
    # The model has no chances for a category that was typed since its round, so the nearest such is offered too.
    typed = np.setdiff1d(np.flatnonzero(current.sizes), current.became)
    if len(typed):
        nearest = typed[(current.centres[typed] @ current.round.features[question.photos].sum(axis=0)).argmax()]
        likeliest = [*likeliest[:2], int(nearest)]
    return {
        "kind": question.kind,
        "photos": tiles(current, question.photos),
        "categories": [_examples(current, number, 3) for number in likeliest],
    }


def questions(session: ReviewSession) -> list[Json]:
    return [
        _posed(session.current, question) for question in next_questions(session.current, session.current.said.asked)
    ]
