"""Putting the report together."""

from pathlib import Path

from ... import __version__
from ...console import SCORE_TITLES
from ...data.taxonomy import Taxonomy
from ..self_check import verdict
from . import charts
from .cards import MOST_DOUBTS, SURE, Photo, develop, make_branches, make_cards
from .subject import Subject
from .templates import render


def write_page(path: Path, subject: Subject) -> None:
    description, assigned, results = subject.description, subject.assigned, subject.results
    tree, known = Taxonomy(description.taxonomy), len(description.known)
    cards, doubts = make_cards(subject, tree), [(d, Photo(d.image, "")) for d in subject.doubts[:MOST_DOUBTS]]
    develop(subject, [*(p for card in cards for p in (*card.typical, *card.doubtful)), *(p for _, p in doubts)])
    free = ~assigned.labelled
    heats = [*charts.affinities(subject, tree), *([charts.confusion(subject)] if results["images"] else [])]
    page = render(
        "report.html",
        ("shared.js", "report.js"),
        subject=subject,
        names=description.categories,
        known=known,
        photos=len(assigned.ids),
        labelled=int(assigned.labelled.sum()),
        in_new=int((assigned.answers.category >= known).sum()),
        sure=float((assigned.answers.confidence[free] >= SURE).mean()) if free.any() else None,
        junk=int((faults.quality != "").sum()) if (faults := assigned.faults) else 0,
        copies=int((faults.copy_of >= 0).sum()) if faults else 0,
        cards=cards,
        root=make_branches(subject, tree, cards),
        doubts=doubts,
        self_check=verdict(results),
        estimate=(estimate := results.get("estimate")),
        curve=estimate and charts.count_curve(estimate, description.classes),
        scores={title: results[key] for key, title in SCORE_TITLES.items() if results.get(key) is not None},
        data={"map": charts.photo_map(subject, tree), "heats": heats},
        version=__version__,
    )
    path.write_text(page, encoding="utf-8")
