"""The commands as functions, of which `taxoscope.__all__` lists the public ones.

Each imports what it needs when called, so that `import taxoscope` is instant.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import is_first_rank, say
from ..errors import TaxoscopeError, explained, require_path
from ..urls import is_url
from .environment import launch_name, launched_ranks

if TYPE_CHECKING:
    from ..inference.predictor import Predictor
    from ..trainer.job import Job
    from ..trainer.recipes import Overrides
    from .plan import Plan

Location = str | Path


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _ranks(nproc: int | None) -> int:
    launched = launched_ranks()
    if nproc is not None and nproc < 1:
        raise TaxoscopeError(f"--nproc is {nproc}. Give 1 or more.")
    if launched and nproc not in (None, 1, launched):
        raise TaxoscopeError(f"A launcher has already started {launched} ranks. Leave out --nproc.")
    return launched or nproc or 1


def _carry_out(job: "Job", data: str, nproc: int | None) -> dict[str, Any]:
    from .local import run_ranks
    from .tasks import already_finished, ordered

    if already_finished(job):
        return job.run.results()
    if job.config.train.steps or (nproc or 1) > 1:
        run_ranks("train", ordered(job, data), nproc or 1)
    else:
        from .alone import work_alone

        work_alone(job)
    return job.run.results()


def _meeting_folder(near: Path) -> Path:
    """Return a folder that a launcher's ranks share and can write in: the nearest to `near`, or the current one."""
    nearest = next(filter(Path.is_dir, [near := near.resolve(), *near.parents]))
    return nearest if os.access(nearest, os.W_OK) else Path.cwd()


def _dry_run(plan: "Plan", nproc: int | None) -> dict[str, Any]:
    from ..data.shards.locating import spare_index
    from .local import run_ranks
    from .rank import be_rank
    from .tasks import estimating, ordered

    if plan.configs[0].method.needs_guide:
        raise TaxoscopeError("--dry-run does not cover discover, whose time is nearly all embedding. Leave it out.")
    shared = _meeting_folder(plan.runs[0].folder.parent) / f".dry-run-{launch_name()}" if launched_ranks() else None
    if plan.in_place and not (plan.fixed and plan.index.exists()):
        plan.index = spare_index(plan.data.name, plan.label_key, shared)
    if not shared:
        return dict(run_ranks("estimate", ordered(plan.jobs()[0], plan.data.name), nproc or 1))
    shared.mkdir(exist_ok=True)
    try:
        return dict(be_rank(partial(estimating, partial(plan.opened_by, 0)), shared))
    finally:
        if is_first_rank():
            shutil.rmtree(shared)


@explained()
def pack(
    source: Location,
    out: Location,
    *,
    labels: Location | None = None,
    taxonomy: Location | None = None,
    classes: Location | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
    label_level: int | None = None,
    label_key: str | None = None,
    in_place: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    keep_classes: Sequence[str] = (),
    dry_run: bool = False,
) -> Path:
    """Write WebDataset shards to `out`, from a folder of images, other tars, Parquet files or `dataset:NAME`.

    `in_place` writes only an index, which points into the tars. The same call resumes one that was cut short.
    `dry_run` only says what would be read.
    """
    from ..data.shards.pack import pack
    from ..data.sources.columns import ColumnNames
    from .plan import stop_at_once
    from .signals import handling

    tables = _path(labels), _path(taxonomy), _path(classes)
    with handling(stop_at_once):
        reading = ColumnNames(path_column, label_column), _names(keep_classes), dry_run
        pack(str(source), Path(out), *tables, max_side, skip_bad, label_level, label_key, in_place, *reading)
    return Path(out)


@explained()
def train(
    recipe: Location,
    data: Location,
    run: Location | None = None,
    *,
    nproc: int | None = None,
    overrides: "Overrides" = (),
    seeds: str | Iterable[int] | None = None,
    dry_run: bool = False,
    label_key: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Train and evaluate, or resume, and return the contents of `results.json`.

    `overrides` is `{"train.steps": 100}` or `["train.steps=100"]`. Under a launcher this process
    becomes a rank; otherwise it starts `nproc` of them. `dry_run` needs no `run`, stores nothing, and returns the
    split and an estimate of time and memory.

    `data` is a folder that `pack` wrote, or anyone's tars, whose labels are in the field `label_key` if that is given.

    `seeds=[0, 1, 2]` trains each in turn in `run/seed-N`. It returns `seeds`, `runs`, a list of their `results`, and
    the `mean` and `std` of each score under the score's name.
    """
    from ..records.config import Config
    from ..records.run import Run
    from ..trainer import recipes
    from ..trainer.job import as_stored
    from .plan import Plan
    from .rank import train_as_rank
    from .seeds import read_seeds, train_seeds

    if run is None and not dry_run:
        raise TaxoscopeError("Training needs a folder for its checkpoints and results. Give --run DIR.")

    def configure(run: Run, seed: dict[str, int]) -> Config:
        typed = recipes.settings_in(overrides) | seed
        return as_stored(recipes.load(recipe, typed, trust_code=trust_code), typed, run, trust_code)

    chosen, folder = None if seeds is None else read_seeds(seeds, overrides), Path(".dry-run" if run is None else run)
    plan = Plan(configure, chosen, str(data), label_key, folder, _ranks(nproc))
    if not (plan.in_place and (dry_run or launched_ranks())):  # otherwise the index's place or its makers come first
        plan.jobs()
    if dry_run:
        if chosen:
            say("The estimate is for one seed.")
        return _dry_run(plan, nproc)
    if chosen:
        return train_seeds(plan, partial(_carry_out, data=str(data), nproc=nproc))
    if launched_ranks():
        return train_as_rank(partial(plan.opened_by, 0), folder)
    return _carry_out(plan.jobs()[0], str(data), nproc)


@explained()
def discover(
    folder: Location,
    run: Location,
    *,
    labels: Location | None = None,
    taxonomy: Location | None = None,
    names: Location | None = None,
    skip_bad: bool | None = None,
    label_level: int | str | None = None,
    label_key: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    keep_classes: Sequence[str] = (),
    dry_run: bool = False,
    nproc: int | None = None,
    overrides: "Overrides" = (),
) -> dict[str, Any]:
    """From partly labelled photos to categories, a taxonomy and a report in `run`. Returns `results.json`.

    The same call resumes. With other photos, labels or settings it starts a new round, and keeps the last.

    Options and settings that an earlier call gave still hold. To drop one, give `"none"` as `labels`, `taxonomy`,
    `names`, `label_level`, `label_key`, a column or `keep_classes`, `False` as `skip_bad`, or `"default"` as a
    setting's value.

    `dry_run` only says what would be read, and returns nothing of use.
    """
    from ..discovery.options import Arguments
    from ..discovery.rounds import is_report_stale, open_round, preview, run_lock, share_round
    from ..records.rounds import DiscoveryRun

    name, home, ranks = require_path(folder), DiscoveryRun(Path(run)), _ranks(nproc)
    given = Arguments(
        name,
        _path(labels),
        _path(taxonomy),
        skip_bad,
        label_level,
        overrides,
        label_key,
        path_column,
        label_column,
        _names(keep_classes),
        _path(names),
    )
    if dry_run:
        preview(given, home)
        return {}
    from .rank import train_as_rank
    from .tasks import opened_by_first

    with ExitStack() as stack:

        def opening() -> "Job":
            stack.enter_context(run_lock(home))
            job = open_round(given, home, ranks)
            if is_report_stale(home):
                report(home.folder)
            return job

        if launched_ranks():
            home.refuse_foreign()  # before the ranks meet there
            shared = partial(opened_by_first, lambda group: share_round(group, opening, name, home))
            return train_as_rank(shared, home.folder)
        job = opening()
        return _carry_out(job, name if is_url(job.shards.location) else job.shards.location, nproc)


@explained()
def load(run: Location, *, trust_code: bool = False) -> "Predictor":
    """A finished run's model, from its folder or its `model.safetensors`.

    `trust_code` allows the import of an outside method that the run names.
    """
    from ..discovery.models import current_model

    model_file, overlay = current_model(Path(run))
    from ..inference.predictor import Predictor

    return Predictor(model_file, trust_code, overlay=overlay)


@explained()
def predict(
    run: Location,
    images: Location,
    out: Location,
    *,
    adapt: bool = False,
    skip_bad: bool = False,
    nproc: int | None = None,
    trust_code: bool = False,
) -> Path:
    """Write assignments for an image, a folder or shards to the table `out`."""
    from ..inference.predictions import is_stream, require_free

    require_free(out := Path(out), skip_bad)  # before torch is imported
    if (ranks := _ranks(nproc)) == 1:
        return load(run, trust_code=trust_code).write(images, out, adapt=adapt, skip_bad=skip_bad)
    from ..discovery.models import current_model
    from .local import run_ranks
    from .rank import be_rank
    from .tasks import predicting

    current_model(Path(run))  # This refuses a run that cannot answer, before any rank starts.
    order = {"run": str(run), "images": require_path(images), "out": str(out)}
    options = {"adapt": adapt, "skip_bad": skip_bad, "trust_code": trust_code}
    if launched_ranks():
        be_rank(partial(predicting, order | options), _meeting_folder(Path() if is_stream(out) else out), trains=False)
    elif is_stream(out):
        with out.open("ab") as stream:
            run_ranks("predict", order | options | {"out": f"/dev/fd/{stream.fileno()}"}, ranks, [stream.fileno()])
    else:
        run_ranks("predict", order | options, ranks)
    return out


@explained()
def report(run: Location, data: Location | None = None, *, trust_code: bool = False) -> Path:
    """Write `report.html` into a finished run. `data` says where its shards are, if they have moved."""
    from ..records.rounds import DiscoveryRun
    from ..trainer.job import reopen

    given = None if data is None else str(data)
    if (home := DiscoveryRun(Path(run), given).require()).is_discovery:
        from ..discovery.reporting import report as report_round

        report_round(home)
    else:
        job = reopen(home.folder, given)
        from ..trainer.reporting import report

        report(job, trust_code)
    return home.report_file


@explained()
def export(
    run: Location,
    out: Location,
    *,
    format: str = "onnx",
    photos: Location | None = None,
    copy: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a finished run's model as ONNX, or a `discover` run's answers as `folders`, `xmp`, `fiftyone` or `coco`.

    `photos` is the photos' folder, if it has moved. `copy` puts copies of them in `out`.
    """
    from ..discovery.models import current_model
    from ..records.rounds import DiscoveryRun

    kind = format.casefold()
    if kind not in ("onnx", "folders", "xmp", "fiftyone", "coco"):
        raise TaxoscopeError(f"--format is {format!r}. Give onnx, folders, xmp, fiftyone or coco.")
    if copy and kind not in ("folders", "fiftyone"):
        raise TaxoscopeError("--copy needs --format folders or fiftyone. Give one of those, or leave it out.")
    if kind != "onnx":
        from ..discovery.exports import export_answers

        export_answers(DiscoveryRun(Path(run)), Path(out), kind, photos, copy)
        return Path(out)
    if photos is not None:
        raise TaxoscopeError("An ONNX model holds no photos. Give another --format, or leave out --photos.")
    model_file, overlay = current_model(DiscoveryRun(Path(run)).require().folder)
    from ..inference.export import export

    export(model_file, Path(out), trust_code, overlay)
    return Path(out)


@explained()
def evaluate(
    run: Location,
    data: Location | None = None,
    *,
    adapt: bool = False,
    cumulative: bool = False,
    nproc: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a run, on its own data unless `data` is given. Nothing in the run is changed.

    `adapt` adapts to each batch, without its labels, before scoring it. `cumulative` carries that on to the next.
    `nproc` ranks share the images, as a launcher's do.
    """
    from ..trainer.job import reopen
    from .local import run_ranks
    from .rank import be_rank
    from .tasks import scoring

    if (ranks := _ranks(nproc)) > 1 and cumulative:
        raise TaxoscopeError("--cumulative takes the batches one after another, so ranks cannot share them. Use one.")
    given, adaptation = None if data is None else str(data), "cumulative" if cumulative else adapt and "per_batch"
    order = {"run": str(run), "data": given, "adaptation": adaptation or None, "trust_code": trust_code}
    results: dict[str, Any]
    if ranks == 1:
        results = scoring(order, None)
    elif launched_ranks():
        results = be_rank(partial(scoring, order), _meeting_folder(Path(run)), trains=False)
    else:
        reopen(Path(run), given)  # This refuses bad input before any rank starts, and indexes tars on every core.
        results = run_ranks("eval", order | {"indexed": True}, ranks)
    return results


def demo(run: Location = "runs/demo") -> dict[str, Any]:
    """Pack scikit-learn's digits into the run folder, train `digits_tida` on them, and write the report."""
    from ..records.run import Run

    Run(Path(run)).refuse_foreign()
    shards = Path(run) / ".digits"
    if not shards.exists():
        pack("dataset:digits", shards)
    results = train("digits_tida", shards, run)
    report(run)
    return results


def recipes(name: Location | None = None) -> dict[str, Any]:
    """The packaged recipes' descriptions by name or, given one, all of its settings."""
    from ..trainer import recipes

    if name is None:
        return {packaged: recipes.load(packaged).description for packaged in recipes.names()}
    return recipes.load(name).model_dump(mode="json")


def compare(*runs: Location) -> list[dict[str, Any]]:
    """Pool runs that differ only in their seed, and give each pool's mean and spread."""
    from ..trainer.tracking.comparison import compare

    return compare([Path(run) for run in runs])


def sync(run: Location) -> None:
    """Send to MLflow whatever it lacks of a run."""
    from ..records.run import Run
    from ..trainer.tracking.process import sync

    sync(Run(Path(run)).require())


def doctor() -> dict[str, str]:
    """Versions, devices, and which kernels are in use."""
    from .doctor import examine

    return examine()
