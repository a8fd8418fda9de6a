"""Where the user's own photos of a run lie. The run itself holds only shrunken copies."""

import os
from pathlib import Path

from pydantic import BaseModel

from ..data.shards import Shards
from ..errors import TaxoscopeError
from ..records.run import Run
from ..storage import read_checked, write_json
from ..urls import is_url, without_secrets


class _Origin(BaseModel):
    format: int = 1
    places: list[str]  # as it was, and then as seen from the run, for when both have moved together


def _file(run: Run) -> Path:
    """An earlier round uses its run's."""
    return run.home / ".origin.json"


def note_origin(run: Run, name: str) -> None:
    place = Path(name).resolve()
    places = [without_secrets(name)] if is_url(name) else [str(place), os.path.relpath(place, run.folder.resolve())]
    write_json(_file(run), _Origin(places=places).model_dump())


def noted_places(run: Run) -> list[str]:
    """Release 1 noted none."""
    file = _file(run)
    return list(read_checked(file, _Origin, 1, "Remove it.")["places"]) if file.exists() else []


def require_round(run: Run, command: str) -> None:
    if run.require().config().method.name != "discover":
        raise TaxoscopeError(f"{run.folder} is a run of `train`, and {command} needs one of `discover`.")
    if not (run.finished and run.issued_file.exists()):
        raise TaxoscopeError(f"{run.folder} is not finished. Run its `discover` command again first.")


def round_shards(run: Run) -> Shards:
    data = run.record()["data"]
    return Shards(data if is_url(data) else str(run.folder / data))


def find_originals(run: Run, shards: Shards, given: str | Path | None) -> Path:
    """The folder that holds at least one of the photos under its old path. `given` says where they have moved."""
    noted = noted_places(run)
    for place in [Path(given)] if given else [run.home / place for place in noted]:
        if any(os.path.isfile(place / path) for path in shards.paths()):
            return place.resolve()
    if not (given or noted):
        raise TaxoscopeError(f"{run.folder} does not say where its photos are. Name their folder with --photos.")
    raise TaxoscopeError(
        f"The photos of {run.folder} are not in {given or noted[0]}. Name their folder with --photos. If you have "
        "sorted or renamed them, or they are packed, run `discover` on a folder of them first."
    )
