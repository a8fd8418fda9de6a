"""What the page is told, as JSON. Names are only ever values."""

from typing import Any

import numpy as np

from ...data.ids import Ids
from ...methods.survey.mixing import MIXED
from . import actions
from .desk import Desk
from .pictures import original
from .questions import Question, next_questions
from .sorting import Sorting

PAGE, NEAREST, SAMPLE, PART = 96, 6, 8, 16  # photos
Json = dict[str, Any]


def tiles(sorting: Sorting, images: Ids | list[int]) -> list[Json]:
    round = sorting.round
    return [
        {
            "id": image,
            "path": round.paths[image],
            "category": sorting.names[sorting.category[image]],
            "confidence": float(sorting.confidence[image]),
            "labelled": bool(sorting.labelled[image]),
            "flag": round.quality[image]
            or (
                "copy"
                if round.copy_of[image] >= 0
                else "unfamiliar" * bool(round.unfamiliar[image] & ~sorting.labelled[image])
            ),
        }
        for image in map(int, images)
    ]


def _asked(desk: Desk) -> list[list[str]]:
    return [subject for _, subject in desk.ledger.entries.values()]


def _doubted(desk: Desk) -> list[int]:
    """Labels that look wrong, and that nobody has confirmed or corrected since they were given."""
    sorting, round, confirmed = desk.sorting, desk.sorting.round, set[str]().union(*_asked(desk))
    unchanged = sorting.labelled & (sorting.category == round.category)
    return [image for image in round.evidence.doubted if unchanged[image] and round.key(image)[0] not in confirmed]


def overview(desk: Desk) -> Json:
    sorting, round, tree = desk.sorting, desk.sorting.round, desk.sorting.tree
    doubtful = np.bincount(sorting.category[(sorting.confidence < 0.9) & round.sound], minlength=len(sorting.names))
    categories = [
        {
            "name": name,
            "size": int(sorting.sizes[number]),
            "labels": int(sorting.labels[number]),
            "new": sorting.is_new(number),
            "doubtful": int(doubtful[number]),
            "mixed": bool(number < len(round.names) and round.mixed[number] >= MIXED),
            "placed": round.evidence.placed.get(name),
        }
        for number, name in enumerate(sorting.names)
        if sorting.sizes[number]
    ]
    last = max(desk.ledger.entries, default=None)
    return {
        "title": desk.folder.name,
        "stamp": desk.stamp,
        "round": round.number,
        "photos": len(round.paths),
        "range": desk.estimate["range"],
        "categories": categories,
        "root": tree.names[0],
        "edges": [
            edge for edge in tree.edges if edge[1] not in sorting.numbers or sorting.sizes[sorting.numbers[edge[1]]]
        ],
        "doubted": len(_doubted(desk)),
        "pending": sorting.pending,
        "undo": last and {"entry": last, "text": desk.ledger.entries[last][0]},
        "update": desk.update and desk.update.describe(),
        "changes": desk.changes,
    }


def listed(desk: Desk, category: str | None, view: str) -> Ids:
    sorting = desk.sorting
    if category is not None:
        return sorting.members(sorting.numbers.get(category, -1))
    if view in ("changed", "labels"):
        return np.array(desk.changed if view == "changed" else _doubted(desk), np.int64)
    open_ = np.flatnonzero(~sorting.labelled & sorting.round.sound)
    return open_[sorting.confidence[open_].argsort(kind="stable")]


def _nearest_labelled(sorting: Sorting, image: int) -> Ids:
    (labelled, rows), round = sorting.labelled_rows, sorting.round
    ranked = labelled[(rows @ -round.evidence.rows[image]).argsort()]
    nearest: Ids = ranked[ranked != image][: NEAREST * bool(round.surveyed[image])]
    return nearest


def details(desk: Desk, image: int) -> Json:
    sorting, round = desk.sorting, desk.sorting.round
    counted = int(round.copy_of[image]) if round.copy_of[image] >= 0 else image
    others = [(n, chance) for n, chance in sorting.alternatives(image) if n != sorting.category[image]]
    return tiles(sorting, [image])[0] | {
        "copy_of": round.paths[counted] if counted != image else None,
        "alternatives": [{"name": sorting.names[n], "chance": p} for n, p in others[:3] if p >= 0.005],
        "nearest": tiles(sorting, _nearest_labelled(sorting, counted)),
        "missing": original(desk.folder, round, image) is None,
    }


def parts(sorting: Sorting, category: str) -> Json:
    staying, leaving = actions.two_parts(sorting, category)
    return {
        "staying": tiles(sorting, staying[:PART]),
        "leaving": tiles(sorting, leaving[:PART]),
        "size": len(leaving),
    }


def _examples(sorting: Sorting, category: int, count: int) -> Json:
    members = sorting.members(category)
    surest = members[sorting.round.sound[members] | sorting.labelled[members]][::-1]
    return {"name": sorting.names[category], "size": len(members), "photos": tiles(sorting, surest[:count])}


def _posed(sorting: Sorting, question: Question) -> Json:
    if question.kind == "same":
        return {"kind": "same", "categories": [_examples(sorting, number, SAMPLE) for number in question.categories]}
    chances = sorting.chances(np.array(question.photos)).sum(axis=0)
    likeliest = [number for number in (-chances).argsort().tolist() if sorting.sizes[number] and chances[number]][:3]
    return {
        "kind": question.kind,
        "photos": tiles(sorting, question.photos),
        "categories": [_examples(sorting, number, 3) for number in likeliest],
    }


def questions(desk: Desk) -> list[Json]:
    return [_posed(desk.sorting, question) for question in next_questions(desk.sorting, _asked(desk))]
