"""Where the user's own photos of a run lie. The run itself holds only shrunken copies."""

import os
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from ..data.shards.opening import is_shards
from ..data.sources.content import matches_key
from ..errors import TaxoscopeError
from ..records.rounds import DiscoveryRun
from ..storage import read_checked, write_json
from ..urls import is_url, without_secrets
from .annotations.replay import Assignments

_TRIED = 20  # files, one of which must be the run's photo of that name


class _Origin(BaseModel):
    format: int = 1
    places: list[str]  # as an absolute path, and then as seen from the run


def note_origin(run: DiscoveryRun, name: str) -> None:
    place = Path(name).resolve()
    places = [without_secrets(name)] if is_url(name) else [str(place), os.path.relpath(place, run.folder.resolve())]
    write_json(run.origin_file, _Origin(places=places).model_dump())


def noted_places(run: DiscoveryRun) -> list[str]:
    file = run.home.origin_file
    return list(read_checked(file, _Origin, 1, "Remove it.")["places"]) if file.exists() else []


def likely_folders(run: DiscoveryRun, given: str | Path | None) -> list[Path]:
    """Return where a run's photos may be: the folder that is `given`, or else that beside the run and where they were.

    In this order, a copied project uses its own.
    """
    places = [Path(given)] if given else [run.home.folder.resolve() / place for place in reversed(noted_places(run))]
    return list(dict.fromkeys(place.resolve() for place in places if place.is_dir() and not is_shards(str(place))))


def holds_photos(folder: Path, current: Assignments) -> bool:
    photos = zip(current.paths, current.round.inputs.contents, strict=True)
    present = ((folder / path, key) for path, key in photos if os.path.isfile(folder / path))
    return any(
        os.access(file, os.R_OK) and matches_key(file.read_bytes(), key) for file, key in islice(present, _TRIED)
    )


def find_originals(run: DiscoveryRun, current: Assignments, given: str | Path | None) -> Path:
    for folder in likely_folders(run, given):
        if holds_photos(folder, current):
            return folder
    noted = noted_places(run)
    if not (given or noted):
        raise TaxoscopeError(f"{run.folder} does not say where its photos are. Name their folder with --photos.")
    raise TaxoscopeError(
        f"The photos of {run.folder} are not in {given or noted[0]}. Name their folder with --photos. If they are "
        "packed, run `discover` on a folder of them first."
    )
