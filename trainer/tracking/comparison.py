"""Runs side by side. Those that differ only in their seeds are pooled."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TaxoscopeError
from ...records.config import Config
from ...records.run import Run
from .departures import departures, published_recipe
from .local_store import ARTIFACTS, DATABASE
from .names import Described, name_runs, settings_of

_SEEDS = ("seed", "split.seed")


class _Finished(NamedTuple):
    about: Described  # without its seeds
    config: Config
    results: dict[str, Any]
    departures: list[str]


def _read(folder: Path) -> _Finished:
    run = Run(folder).require()
    if not run.finished:
        raise TaxoscopeError(f"{folder} is not finished. Run its training command again, or leave it out.")
    config, record, results = run.config(), run.record(), run.results()
    settings = {key: value for key, value in settings_of(config, record).items() if key not in _SEEDS}
    about = Described(config.recipe, settings, record["data"], str(folder))
    return _Finished(about, config, results, departures(config, record, results))


def summarise(results: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float | None]]:
    """The mean and the sample standard deviation of each score that all of the runs have."""
    scores = {name: [result.get(name) for result in results] for name in results[0]}
    complete: dict[str, Any] = {name: row for name, row in scores.items() if all(isinstance(x, float) for x in row)}
    return {
        name: {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}
        for name, values in complete.items()
    }


def _runs_in(folder: Path) -> list[Path]:
    """Itself if it is a run, and otherwise those of an array or a sweep."""
    below = [] if Run(folder).started else [*sorted(folder.glob("*")), *sorted(folder.glob("*/seed-*"))]
    return [path for path in below if Run(path).started] or [folder]


def _row(name: str, pool: list[_Finished], differing: list[str]) -> dict[str, Any]:
    first = pool[0]
    published = first.config.published
    reference = published and published_recipe(published)
    return {
        "name": name,
        "recipe": first.config.recipe,
        "protocol": first.results["protocol"],
        "count": len(pool),
        "runs": [run.about.folder for run in pool],
        "seeds": [run.config.seed for run in pool],
        **summarise([run.results for run in pool]),
        "differs": {key: first.about.settings.get(key) for key in differing},
        "published": published and published.model_dump(),
        "published_recipe": reference and reference.recipe,
        "departures": list(dict.fromkeys(key for run in pool for key in run.departures)),
    }


def compare(folders: list[Path]) -> list[dict[str, Any]]:
    """MLflow's store is passed over, since `runs/*` names it too."""
    given = [folder for folder in folders if not folder.name.startswith((DATABASE, ARTIFACTS))] or folders
    folders = [run for folder in given for run in _runs_in(folder)]
    runs = [_read(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    protocols = {run.results["protocol"]: run.about.folder for run in runs}
    if len(protocols) > 1:
        examples = " and ".join(f"{protocol} ({folder})" for protocol, folder in protocols.items())
        raise TaxoscopeError(f"Scores under different protocols cannot be compared: {examples}. Give one kind.")

    pools: dict[str, list[_Finished]] = {}
    for run in runs:
        pools.setdefault(json.dumps(run.about.settings, sort_keys=True), []).append(run)
    keys = dict.fromkeys(key for run in runs for key in run.about.settings)
    differing = [key for key in keys if len({json.dumps(run.about.settings.get(key)) for run in runs}) > 1]
    names = name_runs([pool[0].about for pool in pools.values()])
    return [_row(name, pool, differing) for name, pool in zip(names, pools.values(), strict=True)]
