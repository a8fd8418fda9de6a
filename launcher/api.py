"""The commands as functions. Each imports what it needs when called, so that `import taxoscope` is instant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..console import is_first_rank, say
from ..errors import TaxoscopeError
from .environment import launched_ranks

Location = str | Path


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def pack(
    source: Location,
    out: Location,
    *,
    labels: Location | None = None,
    taxonomy: Location | None = None,
    classes: Location | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
) -> Path:
    """Write WebDataset shards to `out`, from a folder of images, other tars or `dataset:NAME`."""
    from ..data.pack import pack

    pack(str(source), Path(out), _path(labels), _path(taxonomy), _path(classes), max_side, skip_bad)
    return Path(out)


def train(
    recipe: Location,
    data: Location,
    run: Location,
    *,
    nproc: int | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
) -> dict[str, Any]:
    """Train and evaluate, or resume, and return the contents of `results.json`.

    `overrides` is `{"train.steps": 100}` or `["train.steps=100"]`. Under a launcher this process
    becomes a rank; otherwise it starts `nproc` of them.
    """
    from ..trainer import recipes
    from ..trainer.job import prepare
    from ..trainer.tracking import mirrored
    from .local import run_ranks
    from .rank import be_rank

    launched = launched_ranks()
    if nproc is not None and nproc < 1:
        raise TaxoscopeError(f"--nproc is {nproc}. Give 1 or more.")
    if launched and nproc not in (None, 1, launched):
        raise TaxoscopeError(f"A launcher has already started {launched} ranks. Leave out --nproc.")
    config = recipes.load(recipe, overrides)
    job = prepare(config, str(data), Path(run), launched or nproc or 1)
    if job.run.finished:
        with mirrored(job.run, config.tracking, enabled=is_first_rank()):
            say(f"{run} is already finished.")
    elif launched:
        be_rank(job)
    else:
        run_ranks(job, str(data), nproc or 1)
    return job.run.results()


def evaluate(
    run: Location, data: Location | None = None, *, adapt: bool = False, cumulative: bool = False
) -> dict[str, Any]:
    """Score a run, on its own data unless `data` is given. Nothing in the run is changed.

    `adapt` takes one label-free step on each batch before scoring it. `cumulative` keeps those steps.
    """
    from ..trainer.job import reopen

    job = reopen(Path(run), None if data is None else str(data))
    from ..trainer.evaluation import Adaptation
    from ..trainer.rescoring import rescore

    adaptation = Adaptation("cumulative" if cumulative else "per_batch", job.config.train.batch_size)
    return rescore(job, adaptation if adapt or cumulative else None)


def demo(run: Location = "runs/demo") -> dict[str, Any]:
    """Pack scikit-learn's digits into the run folder, and train `digits_tida` on them."""
    from ..trainer.run import Run

    Run(Path(run)).refuse_foreign()
    shards = Path(run) / ".digits"
    if not shards.exists():
        pack("dataset:digits", shards)
    return train("digits_tida", shards, run)


def recipes(name: Location | None = None) -> dict[str, Any]:
    """The packaged recipes' descriptions by name or, given one, all of its settings."""
    from ..trainer import recipes

    if name is None:
        return {packaged: recipes.load(packaged).description for packaged in recipes.names()}
    return recipes.load(name).model_dump(mode="json")


def compare(*runs: Location) -> list[dict[str, Any]]:
    """Pool runs that differ only in their seed, and give each pool's mean and spread."""
    from ..trainer.comparison import compare

    return compare([Path(run) for run in runs])


def sync(run: Location) -> None:
    """Send to MLflow whatever it lacks of a run."""
    from ..trainer.run import Run
    from ..trainer.tracking import sync

    sync(Run(Path(run)).require())


def doctor() -> dict[str, str]:
    """Versions, devices, and which kernels are in use."""
    from .doctor import examine

    return examine()
