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


def _holds(folder: Path, current: Assignments) -> bool:
    photos = zip(current.paths, current.round.inputs.contents, strict=True)
    present = ((folder / path, key) for path, key in photos if os.path.isfile(folder / path))
    return any(
        os.access(file, os.R_OK) and matches_key(file.read_bytes(), key) for file, key in islice(present, _TRIED)
    )


def find_originals(run: DiscoveryRun, current: Assignments, given: str | Path | None, or_sorted: bool = False) -> Path:
    """Return the folder of a run's photos: the one that is `given`, or that beside the run, or where they were.

    The second comes before the third so that a copied project uses its own. With `or_sorted`, a folder will do in
    which none of them is at its old path.
    """
    noted = noted_places(run)
    places = [Path(given)] if given else [run.home.folder.resolve() / place for place in reversed(noted)]
    folders = [place.resolve() for place in places if place.is_dir() and not is_shards(str(place))]
    for folder in folders:
        if _holds(folder, current):
            return folder
    if folders and or_sorted:
        return folders[0]
    if not (given or noted):
        raise TaxoscopeError(f"{run.folder} does not say where its photos are. Name their folder with --photos.")
    raise TaxoscopeError(
        f"The photos of {run.folder} are not in {given or noted[0]}. Name their folder with --photos. If they are "
        "packed, run `discover` on a folder of them first."
    )
