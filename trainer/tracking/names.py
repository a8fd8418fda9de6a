"""Naming runs by what differs between them, as in `digits_tida train.lr=0.1`."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...methods.outside import is_import_path
from ...records.config import Config, may_change
from .. import recipes

_FROM_THE_DATA = ("classes", "split.known_classes")  # where a recipe leaves them open
_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST = 60  # characters of a value


class Described(NamedTuple):
    """A run, or a pool of them. Values may be text, as MLflow keeps them."""

    recipe: str
    settings: Mapping[str, Any]
    data: str  # where its shards were
    folder: str


def settings_of(config: Config, record: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides what a run learns. `data` is the fingerprint of its shards."""
    settings = {key: value for key, value in config.flat().items() if not may_change(key)}
    if (record["estimate"] or {}).get("used"):
        settings["classes"] = "auto"
    return settings | {"data": record["data_hash"]}


def as_typed(value: object) -> str:
    """As a command line would give it. A long value is cut, and ends in a digest that keeps it distinct."""
    text = str(value)
    text = re.sub(r"^(-?\d+)\.0$", r"\1", _WORDS.get(text, text))
    if text.startswith("["):
        text = text.replace(", ", ",").replace("'", "")
    if len(text) > _LONGEST:
        text = f"{text[:25]}...{text[-25:]}@{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"
    return text


@cache
def _implied(recipe: str) -> dict[str, str]:
    """What the name of a packaged recipe already says. Nothing is known of a user's own."""
    flat = config.flat() if (config := recipes.packaged(recipe)) else {}
    open_keys = ["seed", *(key for key in _FROM_THE_DATA if flat.get(key) is None)]
    return {key: as_typed(value) for key, value in flat.items() if key not in open_keys}


def _folder_name(run: Described) -> str:
    folder = PurePosixPath(run.folder)
    return folder.parent.name if folder.name.startswith("seed-") and folder.parent.name else folder.name


def data_name(run: Described) -> str:
    """Shards that a run keeps in a hidden folder of its own go by the run's name."""
    name = PurePosixPath(run.data.partition("?")[0]).name
    return _folder_name(run) if name.startswith(".") else name


def _shown_settings(runs: Sequence[Described]) -> list[dict[str, str]]:
    """Data goes by its folder's name, and by its fingerprint too if other data has that name."""
    titles = {run.settings["data"]: data_name(run) for run in runs}
    taken = list(titles.values())
    titles = {key: name if taken.count(name) == 1 else f"{name}@{key[:6]}" for key, name in titles.items()}
    return [
        {key: as_typed(value) for key, value in run.settings.items()} | {"data": titles[run.settings["data"]]}
        for run in runs
    ]


def _title(run: Described) -> str:
    method = str(run.settings["method.name"])
    return method.partition(":")[2] if is_import_path(method) else run.recipe


def name_runs(runs: Sequence[Described]) -> list[str]:
    """Each name is a recipe or an outside method's class, and then the settings that tell the run from the others.

    A setting is left out where it is the recipe's own, and where all runs changed it alike. One that the recipe's
    name says nothing of is held only against the other runs of that recipe.
    """
    # For each run and key: the runs that it is held against, and its value unless that goes without saying.
    claims: list[list[tuple[str, tuple[str, ...], str | None]]] = []
    for run, settings in zip(runs, _shown_settings(runs), strict=True):
        title, implied = _title(run), _implied(run.recipe)
        if is_import_path(settings["method.name"]):
            implied = {key: value for key, value in implied.items() if not key.startswith("method.")}
        claims.append([("recipe", (title,), run.recipe)])
        for key, value in sorted(settings.items(), key=lambda item: (item[0] == "seed", item[0])):
            among: tuple[str, ...] = () if key in implied else (title, run.recipe)
            claims[-1].append((key, among, None if value == implied.get(key) else value))

    values: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for key, among, claimed in chain.from_iterable(claims):
        for scope in {(), among}:
            values[key, *scope].add(claimed)
    names = [
        _title(run)
        + "".join(f" {key}={value}" for key, among, value in own if value is not None and len(values[key, *among]) > 1)
        for run, own in zip(runs, claims, strict=True)
    ]
    return [
        name if names.count(name) == 1 else f"{name} ({_folder_name(run)})"
        for name, run in zip(names, runs, strict=True)
    ]
