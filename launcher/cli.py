"""The command line. Results go to standard output, and everything else to standard error."""

import json
import os
import shlex
import sys
import time
import traceback
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from typer import Argument, Option

from .. import __version__
from ..console import SCORE_TITLES, is_first_rank, printable
from ..errors import Stopped, TaxoscopeError, explain, some
from ..processes import collect_seldom, leave
from ..urls import without_secrets
from . import api
from .messages import tell_user

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]

Labels = Annotated[Path | None, Option(metavar="FILE", help="A table of path and label, Camtrap DP, or COCO JSON.")]
Tree = Annotated[
    Path | None, Option(metavar="FILE", help="A table of parent and child, or with a column for each rank.")
]
LabelLevel = Annotated[int | None, Option(metavar="N", help="The depth of the folders that name classes; 1 is top.")]
LabelKey = Annotated[
    str | None, Option(metavar="KEY", help="The field of a sample's JSON, or the Parquet column, that holds its label.")
]
PathColumn = Annotated[str | None, Option(metavar="NAME", help="The column of --labels that names the images.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column of --labels that holds the labels.")]
KeepClass = Annotated[
    list[str] | None, Option(metavar="NAME", help="Take a name such as unknown as a class. Repeatable.")
]
Preview = Annotated[bool, Option("--dry-run", help="Print what would be read, and write nothing.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Record unreadable images and go on.")]
Settings = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, as docs/settings.md lists them.")]
Processes = Annotated[int | None, Option(metavar="N", help="Ranks on this machine, one a GPU. Default: 1.")]
OwnData = Annotated[str | None, Option(metavar="DIR", help="Shards or tars. Default: those it trained on.")]
Adapt = Annotated[bool, Option("--adapt", help="Adapt to each batch first, without labels.")]
Trust = Annotated[bool, Option("--trust-code", help="Allow the import of an outside method that the run names.")]
NoImport = Annotated[bool, Option("--trust-code", help="Accepted, though this command imports no method.")]


def _show(text: str) -> None:
    if is_first_rank():
        print(printable(text))


def _needed(folder: Path | None, dry_run: bool, name: str) -> Path:
    if folder is None and not dry_run:
        raise TaxoscopeError(f"Give {name}.")
    return folder or Path(".dry-run")


def _show_scores(results: dict[str, Any], figures: dict[str, str] | None = None) -> None:
    if not results["images"]:
        return _show("No scores: the data has no labelled images to score.")
    figures = figures or {key: f"{results[key]:.1f}" for key in SCORE_TITLES if results.get(key) is not None}
    _show("  ".join(f"{SCORE_TITLES[key]} {figure}" for key, figure in figures.items()))
    images = f"{results['images']:,} {results['scored_on']}"
    _show(f"{results['protocol'].upper()} protocol, {images}, split {results['split_hash']}")


def _show_seeds(pool: dict[str, Any]) -> None:
    from ..trainer.tracking.tables import mean_and_spread

    _show_scores(pool["results"][0], {key: mean_and_spread(pool[key]) for key in SCORE_TITLES if key in pool})
    if len(pool["seeds"]) > 1 and "all" in pool:
        _show(f"Mean ± sample standard deviation over seeds {', '.join(map(str, pool['seeds']))}")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds" if seconds >= 1.5 else "a second"
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.1f} minutes"


def _show_estimate(found: dict[str, Any]) -> None:
    split, cache = found["split"], f", and {found['cache_gb']:,.2f} GB more of cache" * bool(found["cache_gb"])
    phases = "".join(f"           {name:13}{_duration(seconds)}\n" for name, seconds in found["phases"].items())
    _show(
        f"Split    {split['hash']}: {split['labelled']:,} labelled, {split['unlabelled']:,} unlabelled, "
        f"and {split['scored']:,} {split['scored_on']} to score\n"
        f"Known    {len(split['known'])} classes: {some(split['known'], 10)}\n"
        f"Step     {found['step_seconds']:.3g} s on {found['ranks']} x {found['device']}\n"
        f"Time     about {_duration(3600 * found['hours'])} for {found['steps']:,} steps:\n{phases}"
        f"Memory   {found['memory_gb']:.1f} GB a rank\n"
        f"Disk     {found['checkpoint_gb']:.2g} GB a checkpoint{cache}"
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        _show(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
    # The deepspeed launcher puts this before the program's own arguments. It sets LOCAL_RANK as well.
    local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Find the unknown categories in partly labelled images."""


@app.command()
def demo(run: Annotated[Path, Option(metavar="DIR", help="The run's folder.")] = Path("runs/demo")) -> None:
    """Learn ten digits from a few labels of five. Nothing is downloaded."""
    from ..records.run import Run
    from ..trainer.tracking.process import tracking_uri

    _show_scores(api.demo(run))
    uri = without_secrets(tracking_uri(Run(run), Run(run).config().tracking))
    mlflow = shlex.join([str(Path(sys.executable).with_name("mlflow")), "ui", "--backend-store-uri", uri])
    _show(f"\nOpen the report in a browser:\n  {Run(run).report_file.resolve().as_uri()}")
    _show("For the run's curves in MLflow:")
    _show(f"  {uri}" if uri.startswith("http") else f"  MLFLOW_DISABLE_TELEMETRY=true {mlflow}")


@app.command()
def pack(
    source: Annotated[str, Argument(metavar="SOURCE", help="A folder, WebDataset tars, Parquet, or dataset:NAME.")],
    out: Annotated[Path | None, Argument(metavar="OUT", help="A new folder for the shards.")] = None,
    labels: Labels = None,
    taxonomy: Tree = None,
    classes: Annotated[Path | None, Option(metavar="FILE", help="The classes to keep, in order.")] = None,
    max_side: Annotated[int | None, Option(metavar="N", help="Shrink larger images to N pixels.")] = None,
    skip_bad: SkipBad = False,
    label_level: LabelLevel = None,
    label_key: LabelKey = None,
    in_place: Annotated[bool, Option("--in-place", help="Write only an index, which points into the tars.")] = False,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    keep_class: KeepClass = None,
    dry_run: Preview = False,
) -> None:
    """Write WebDataset shards. The same command again resumes."""
    out = _needed(out, dry_run, "OUT, a new folder for the shards")
    options: dict[str, Any] = {"labels": labels, "taxonomy": taxonomy, "classes": classes, "label_key": label_key}
    options |= {
        "path_column": path_column,
        "label_column": label_column,
        "keep_classes": keep_class or (),
        "dry_run": dry_run,
    }
    with redirect_stderr(sys.stdout) if dry_run else nullcontext():
        api.pack(
            source, out, **options, max_side=max_side, skip_bad=skip_bad, label_level=label_level, in_place=in_place
        )


@app.command()
def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A packaged recipe or a YAML file.")],
    data: Annotated[str, Option(metavar="DIR", help="Shards, or tars by folder, glob or range. Also by URL.")],
    overrides: Settings = None,
    run: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. A dry run needs none.")] = None,
    nproc: Processes = None,
    seeds: Annotated[str | None, Option(metavar="0,1,2", help="Train these seeds in turn, each in DIR/seed-N.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the data, and estimate time and memory.")] = False,
    label_key: LabelKey = None,
    trust_code: Trust = False,
) -> None:
    """Train and evaluate. The same command again resumes."""
    options: dict[str, Any] = {"nproc": nproc, "seeds": seeds, "dry_run": dry_run, "label_key": label_key}
    results = api.train(recipe, data, run, overrides=overrides or (), trust_code=trust_code, **options)
    if is_first_rank():
        (_show_estimate if dry_run else _show_seeds if seeds else _show_scores)(results)


@app.command()
def discover(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Photos, some in folders named by class; or shards.")],
    overrides: Settings = None,
    run: Annotated[Path | None, Option(metavar="DIR", help="A folder for the results.")] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A table of path and label, or an edited assignments.csv.")
    ] = None,
    taxonomy: Tree = None,
    names: Annotated[
        Path | None, Option(metavar="FILE", help="Names to suggest for new categories: one on each line, or a tree.")
    ] = None,
    skip_bad: Annotated[
        bool | None, Option("--skip-bad/--no-skip-bad", help="Record unreadable images and go on.")
    ] = None,
    label_level: Annotated[
        str | None, Option(metavar="N", help="The depth of the folders that name classes; 1 is top.")
    ] = None,
    label_key: LabelKey = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    keep_class: KeepClass = None,
    dry_run: Preview = False,
    nproc: Processes = None,
) -> None:
    """Find the new categories among partly labelled photos.

    A run keeps the options and settings that it was given. To drop one, give it the value none, as in --labels none,
    or give --no-skip-bad or KEY=default.
    """
    from ..inference.naming import is_unnamed
    from ..inference.self_check import verdict
    from ..records.rounds import DiscoveryRun

    options: dict[str, Any] = {"labels": labels, "taxonomy": taxonomy, "skip_bad": skip_bad, "nproc": nproc}
    options |= {"label_level": label_level, "label_key": label_key, "dry_run": dry_run, "names": names}
    options |= {"path_column": path_column, "label_column": label_column, "keep_classes": keep_class or ()}
    run = _needed(run, dry_run, "--run DIR, a folder for the results")
    with redirect_stderr(sys.stdout) if dry_run else nullcontext():
        results, found = api.discover(folder, run, overrides=overrides or (), **options), DiscoveryRun(run)
    if dry_run or not is_first_rank():
        return
    classes = found.config().class_count
    known = sum(not is_unnamed(name) for name in found.record()["split"]["known"])
    _show(f"{classes} categories: {known} known and {classes - known} new.")
    if results["images"]:
        _show_scores(results)
    if checked := verdict(results):
        _show(checked["text"])
    _show(
        f"Report       {found.report_file}\nAssignments  {found.assignments_file}\nTaxonomy     {found.taxonomy_file}"
    )
    if found.suggestions_file.exists():
        _show(f"Suggestions  {found.suggestions_file}")
    if not results["images"]:
        _show(f"To name the new categories and correct mistakes: {shlex.join(['taxoscope', 'review', str(run)])}")


@app.command()
def review(
    run: RunFolder,
    port: Annotated[int, Option(metavar="N", help="Default: any free one.", show_default=False)] = 0,
    photos: Annotated[Path | None, Option(metavar="FOLDER", help="Where the photos are, if they have moved.")] = None,
) -> None:
    """Look through a run of discover in the browser, and correct it."""
    from ..discovery.review.server import serve
    from ..records.rounds import DiscoveryRun

    serve(DiscoveryRun(run), photos, port)


@app.command()
def predict(
    run: RunFolder,
    images: Annotated[str, Argument(metavar="INPUT", help="An image, a folder or shards.")],
    out: Annotated[Path, Option(metavar="FILE", help="The table to write.")],
    adapt: Adapt = False,
    skip_bad: SkipBad = False,
    nproc: Processes = None,
    trust_code: Trust = False,
) -> None:
    """Assign new images to a run's categories."""
    api.predict(run, images, out, adapt=adapt, skip_bad=skip_bad, nproc=nproc, trust_code=trust_code)


@app.command()
def report(run: RunFolder, data: OwnData = None, trust_code: Trust = False) -> None:
    """Write report.html, one file that opens offline."""
    _show(str(api.report(run, data, trust_code=trust_code)))


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, Argument(metavar="OUT", help="A file for onnx and coco, and otherwise a folder.")],
    kind: Annotated[
        str, Option("--format", metavar="F", help="onnx (the default), folders, xmp, fiftyone or coco.")
    ] = "onnx",
    photos: Annotated[Path | None, Option(metavar="FOLDER", help="The run's photos, if they have moved.")] = None,
    copy: Annotated[bool, Option("--copy", help="Copy the photos into OUT, for folders or fiftyone.")] = False,
    trust_code: Trust = False,
) -> None:
    """Write the model as ONNX, or the answers of discover for other programs."""
    _show(str(api.export(run, out, format=kind, photos=photos, copy=copy, trust_code=trust_code)))


@app.command("eval")
def evaluate(
    run: RunFolder,
    data: OwnData = None,
    adapt: Adapt = False,
    cumulative: Annotated[bool, Option("--cumulative", help="Adapt, and keep each step for the next.")] = False,
    as_json: AsJson = False,
    nproc: Processes = None,
    trust_code: Trust = False,
) -> None:
    """Score a run."""
    results = api.evaluate(run, data, adapt=adapt, cumulative=cumulative, nproc=nproc, trust_code=trust_code)
    if as_json:
        _show(json.dumps(results, indent=2))
    else:
        _show_scores(results)


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished runs, or folders of them.")],
    as_json: AsJson = False,
    style: Annotated[str | None, Option("--format", metavar="F", help="markdown (the default), latex or csv.")] = None,
    trust_code: NoImport = False,
) -> None:
    """Mean and spread over seeds, beside the published figure."""
    from ..trainer.tracking.tables import formatter

    if as_json and style is not None:
        raise TaxoscopeError("--json and --format both choose the output. Leave one out.")
    as_table, pools = formatter("markdown" if style is None else style), api.compare(*runs)
    _show(json.dumps(pools, indent=2) if as_json else as_table(pools))


@app.command()
def sync(run: RunFolder, trust_code: NoImport = False) -> None:
    """Send a run's metrics to MLflow afterwards, without duplicates."""
    api.sync(run)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A recipe to print.")] = None,
) -> None:
    """List the recipes, or print one with every setting."""
    found = api.recipes(name)
    if name:
        _show(yaml.safe_dump(found, sort_keys=False, allow_unicode=True).rstrip())
    else:
        _show("\n".join(f"{recipe:24}{description}" for recipe, description in found.items()))


@app.command()
def doctor() -> None:
    """Versions, devices, and which kernels are in use."""
    _show("\n".join(f"{subject:13}{finding}" for subject, finding in api.doctor().items()))


def _run() -> int:
    try:
        app(prog_name="taxoscope")
    except SystemExit as done:
        return int(done.code or 0)
    except (TaxoscopeError, OSError) as caught:
        error = explain(caught) if isinstance(caught, OSError) else caught
        if error.told or (isinstance(error, Stopped) and not is_first_rank()):
            return error.status
        if not is_first_rank():
            time.sleep(3)  # if the first rank has the same error, the launcher ends this one before it repeats it
        tell_user(error)
        return error.status
    except Exception:
        traceback.print_exc()
    return 1


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    collect_seldom()
    status = _run()
    if "RANK" in os.environ:
        leave(status)
    sys.exit(status)
