"""Two tabs, tables, folders, undo, updates and kills, against a plain dictionary of what the person said."""

import copy
import itertools
import json
import os
import random

import pytest
from helpers import table
from stand_in import discover, edit, killed_at, make_photos

from taxoscope import TaxoscopeError
from taxoscope.discovery.annotations.corrections import current_answers
from taxoscope.discovery.review.routes import Action, _decide
from taxoscope.discovery.review.session import ReviewSession
from taxoscope.launcher import api
from taxoscope.records.rounds import DiscoveryRun


class Person:
    """`said` has the name of each folder's class, and the corrections by a photo's bytes. None takes a label away."""

    def __init__(self, photos, run, seed):
        self.photos, self.run, self.dice, self.fresh = photos, run, random.Random(seed), itertools.count(100)
        self.said, self.before, self.after = {"folders": {"heron": "heron", "egret": "egret"}, "labels": {}}, [], []
        self.tabs = [ReviewSession(DiscoveryRun(run), None) for _ in range(2)]
        self.views = [self.look(tab) for tab in self.tabs]
        self.refusals = 0

    def look(self, tab):
        tab.refresh()
        rows = list(tab.current.rows(range(len(tab.current.paths))))
        return tab.stamp, [(row, (self.photos / row["path"]).read_bytes()) for row in rows], tab.current.said

    def expected(self):
        files = {str(file.relative_to(self.photos)): file.read_bytes() for file in self.photos.rglob("*.jpg")}
        folders, labels = self.said["folders"], self.said["labels"]
        return {path: labels.get(content, folders.get(path.partition("/")[0])) for path, content in files.items()}

    def remember(self):
        self.before.append(copy.deepcopy(self.said))
        self.after.clear()

    @staticmethod
    def rename(said, old, new):
        for names in said.values():
            names |= {key: new for key, name in names.items() if name == old}

    def on_the_page(self):
        """A tab acts on what it last showed, which may be stale."""
        stamp, rows, said = self.views[number := self.dice.randrange(2)]
        images, names = self.dice.sample(range(len(rows)), 2), sorted({row["category"] for row, _ in rows})
        old, new = self.dice.choice(names), self.dice.choice([*names, f"name{next(self.fresh)}"])
        kind = self.dice.choice(["move", "move", "confirm", "reject", "rename", "undo", "undo", "redo"])
        details = {"photos": images, "to": new if kind == "move" else None}
        if kind == "rename":
            details = {"names": [old], "to": new}
        elif kind in ("undo", "redo"):
            details = {"entry": [0, *(said.done if kind == "undo" else said.undone)][-1]}
        action = Action(kind=kind, stamp=stamp, **details)
        try:
            self.tabs[number].act(stamp, lambda *answers: _decide(action, *answers))
        except TaxoscopeError:
            self.refusals += 1
        else:
            if kind in ("undo", "redo"):
                source, target = (self.before, self.after) if kind == "undo" else (self.after, self.before)
                target.append(self.said)
                self.said = source.pop()
            else:
                self.remember()
            for row, content in (rows[image] for image in details.get("photos", ())):
                if kind != "reject" or row["source"] == "user":
                    self.said["labels"][content] = {"move": new, "confirm": row["category"], "reject": None}[kind]
            if kind == "rename":
                self.rename(self.said, old, new)
        self.views[number] = self.look(self.tabs[number])

    def in_the_table(self):
        rows = table(self.run / "assignments.csv")
        row = self.dice.choice(rows)
        name = self.dice.choice(
            sorted({other["category"] for other in rows} - {row["category"]} | {f"typed{next(self.fresh)}"})
        )
        edit(self.run / "assignments.csv", {row["path"]: name})
        self.remember()
        self.said["labels"][(self.photos / row["path"]).read_bytes()] = name

    def move_a_photo(self):
        """The first photos of a class stay, so that it is not renamed."""
        file = self.dice.choice(sorted({*self.photos.glob("unlabelled/*/*.jpg"), *self.photos.glob("*/moved*.jpg")}))
        folder = self.dice.choice([*self.said["folders"], "unlabelled/west"])
        if folder in self.said["folders"] and file.parent.name != folder:
            for said in (self.said, *self.before, *self.after):
                said["labels"].pop(file.read_bytes(), None)
        (self.photos / folder).mkdir(exist_ok=True)
        file.rename(self.photos / folder / f"moved{next(self.fresh)}.jpg")

    def rename_a_folder(self):
        old, new = self.dice.choice(sorted(self.said["folders"])), f"folder{next(self.fresh)}"
        (self.photos / old).rename(self.photos / new)
        for said in (self.said, *self.before, *self.after):
            said["folders"][new] = said["folders"].pop(old)
            self.rename(said, said["folders"][new], new)

    def update(self):
        labels = [*self.expected().values()]
        if None in labels and any(labels):
            assert discover(self.photos, self.run) == self.expected()

    def kill_an_update(self):
        labels = [*self.expected().values()]
        if None in labels and any(labels):
            killed_at(self.dice.randrange(50), lambda: discover(self.photos, self.run))
            self.update()

    def check(self):
        def cells(rows):
            return {row["path"]: (row["category"], row["source"], str(row["novel"]).lower()) for row in rows}

        answers = cells(current_answers(DiscoveryRun(self.run)).rows())
        assert {
            path: name if source == "user" else None for path, (name, source, _) in answers.items()
        } == self.expected()
        api.export(self.run, out := self.run.with_name("coco.json"), format="coco")
        coco = json.loads(out.read_text())
        names = {category["id"]: category["name"] for category in coco["categories"]}
        exported = (one | {"path": one["id"], "category": names[one["category_id"]]} for one in coco["annotations"])
        assert cells(exported) == answers
        for tab in self.tabs:
            tab.refresh()
            assert cells(tab.current.rows()) == answers
        assert cells(table(self.run / "assignments.csv")) == answers


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 6))))
def test_the_labels_are_exactly_what_the_person_said_and_every_output_agrees(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    discover(photos := make_photos(tmp_path / "photos"), run := tmp_path / "run")
    person = Person(photos, run, seed)
    elsewhere = [person.in_the_table, person.move_a_photo, person.rename_a_folder]
    for step in person.dice.choices(
        [person.on_the_page, *elsewhere, person.update, person.kill_an_update], [12, 2, 2, 1, 2, 1], k=60
    ):
        step()
        if step in elsewhere and person.dice.random() < 0.3:  # `discover` is then the first to see it.
            person.update()
        person.check()
    assert person.refusals < 40 and len(person.tabs[0].current.said.rounds) > 1
