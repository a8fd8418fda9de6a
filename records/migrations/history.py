"""Corrections of formats 1 and 2: `edits.csv`, and the review page's `.history/`.

That page labelled up to ten typical photos of a category, in order to name it, merge it, move it or add to it.
"""

import re
from typing import NamedTuple

from pydantic import BaseModel

from ...data.sources.finder import plain_path
from ...data.sources.tables import read_records
from ...storage import read_checked
from ..rounds import DiscoveryRun

_STAND_INS = 10


class Edit(NamedTuple):
    path: str
    label: str
    parent: str
    replaced: str
    content: str
    rejected: str = ""

    @property
    def key(self) -> str:
        return self.content or plain_path(self.path)


class Entry(BaseModel):
    """One action. Its edits and moves are given as before and after."""

    round: int = 0
    text: str
    edits: list[tuple[Edit | None, Edit]]
    moves: dict[str, tuple[str | None, str]]
    asked: list[str]

    @property
    def renaming(self) -> dict[str, str]:
        """The new name of a category that was named or merged, by its old one."""
        for name in {edit.label for _, edit in self.edits if edit.label}:
            for start, end in (("Named ", f" {name}"), ("Merged ", f" into {name}")):
                if self.text.startswith(start) and self.text.endswith(end):
                    return {self.text[len(start) : -len(end)]: name}
        return {}

    @property
    def chosen(self) -> list[Edit]:
        """The edits of photos that the person chose. Where those cannot be told from the others, all count."""
        edits = [edit for _, edit in self.edits]
        if self.renaming or self.moves:
            return []
        said = re.match(r"(Put|Confirmed) ([\d,]+) photos?\b", self.text)
        labels = [edit for edit in edits if edit.label]
        extra = len(labels) - int(said[2].replace(",", "")) if said and len({e.label for e in labels}) == 1 else 0
        return edits[extra:] if extra == _STAND_INS else edits


def read_edits(run: DiscoveryRun) -> list[Edit]:
    rows = read_records(run.edits_file, ("path", "label"), Edit._fields) if run.edits_file.exists() else ()
    return [Edit(**cells) for _, cells in rows]


def read_history(run: DiscoveryRun) -> list[Entry]:
    files = sorted((int(file.stem), file) for file in run.folder.glob(".history/*.json") if file.stem.isdecimal())
    return [Entry(**read_checked(file, Entry, 1, "Remove it.")) for _, file in files]
