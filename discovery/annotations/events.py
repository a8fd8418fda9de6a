"""The log of what a person did, one event a line. Lines are only ever added."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...errors import TaxoscopeError
from ...storage import flush, parse_json

FORMAT = 1


class Event(BaseModel):
    """Photos are named by their content, categories by their id, and other events by their number, from 1."""

    origin: Literal["page", "table", "files", "round"] = "page"
    text: str = ""  # says what was done. An event that has a text can be undone.
    labels: dict[str, str | None] = {}  # "" takes a photo's label away, and None gives it back that of its folder
    rejections: dict[str, list[str]] = {}  # all of the categories that a photo is not in
    names: dict[str, str] = {}  # Categories that have the same name are merged.
    moves: dict[str, str] = {}  # the new parent of a category or a group
    asked: list[str] = []  # photos or categories that are not to be asked about again
    splits: list[str] = []  # categories whose typical photos must be chosen anew
    undo: list[int] = []
    redo: int | None = None
    # The rest holds even if the event is undone.
    photos: dict[str, tuple[str, str]] = {}  # a photo's path, and the category of its folder
    left: list[str] = []  # the paths that those photos have left, where there are identical files
    folders: dict[str, str] = {}  # the category that a folder's name stands for, or ""
    table: str = ""  # in which `rows` were edited
    rows: dict[str, str] = {}  # what was typed, by the row's id
    same: dict[str, str] = {}  # the content of a photo that had been known by another key
    round: int | None = None  # the number of a round that has finished, with these `categories`
    categories: list[str] = []

    @property
    def steers_a_round(self) -> bool:
        return bool(self.labels or self.names or self.moves)


def _whole_lines(log: Path) -> bytes:
    """A kill may have torn the last line, whose action was then never reported as done."""
    content = log.read_bytes() if log.exists() else b""
    return content[: content.rfind(b"\n") + 1]


def read_events(log: Path) -> list[Event]:
    if not (lines := _whole_lines(log).splitlines()):
        return []
    parse_json(lines[0], log, FORMAT)
    try:
        return [Event.model_validate_json(line) for line in lines[1:]]
    except ValidationError:
        raise TaxoscopeError(f"{log}, which holds your corrections, is damaged. Restore it.") from None


def append_events(log: Path, events: Sequence[Event]) -> None:
    """The caller holds the run's lock."""
    kept = len(_whole_lines(log))
    lines = [f'{{"format": {FORMAT}}}'] * (not kept) + [
        event.model_dump_json(exclude_defaults=True) for event in events
    ]
    with log.open("ab") as file:
        file.truncate(kept)
        file.write("".join(f"{line}\n" for line in lines).encode())
        file.flush()
        os.fsync(file.fileno())
    if not kept:
        flush(log.parent)
