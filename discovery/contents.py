"""What a round notes of each photo that it was given. Release 1 noted nothing."""

from typing import NamedTuple

from pydantic import BaseModel

from ..records.run import Run
from ..storage import read_checked

CONTENTS = "contents.json"  # among a round's shards


class Photo(NamedTuple):
    content: str
    label: str  # by its folder or the user's own table, before any correction


class Contents(BaseModel):
    format: int = 1
    label_level: int | None
    photos: dict[str, Photo]  # by path


def stored_contents(run: Run) -> Contents | None:
    file = run.photos / CONTENTS
    return Contents(**read_checked(file, Contents, 1, "Remove it.")) if file.exists() else None
