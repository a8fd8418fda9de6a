"""Copies a run folder to MLflow. It runs as a program (see `process`), and no other file imports MLflow.

The folder is the truth. Each pass sends what MLflow lacks, so a pass may be repeated or interrupted.
"""

import glob
import json
import os
import select
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy import Engine, event

from ...console import printable, warn
from ...processes import die_with
from ...records.config import may_change
from ...records.run import Run
from ...storage import locked, replacing
from ...urls import is_url, without_secrets
from .local_store import ARTIFACTS, SQLITE, connect, follow_move, split_uri, turn_at
from .names import Described, data_name, name_runs
from .points import Point, Points

PAUSE = 5  # seconds between passes
_BATCH = 1000  # metrics; MLflow's limit
_ID_TAG = "taxoscope.id"
_NAME_TAG = "taxoscope.name"  # the name that was given here, by which one that a person chose is told apart
_NOT_SETTINGS = ("recipe", "split_hash", "data_hash", "classes_estimated")  # among the parameters
_LONGEST_NAME = 250  # MLflow's limit
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # so that the page opens on runs, not on traces


@cache
def _handle(folder: Path) -> str:
    """A path to `folder` that needs no quoting, on which versions of SQLAlchemy disagree."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _connect(dialect: Any, _: Any, arguments: list[str], options: dict[str, Any]) -> Any:
    """Open a store for SQLAlchemy. None leaves any other database to it."""
    ours = dialect.name == "sqlite" and arguments[0].startswith("/proc/self/fd/")
    return connect(Path(arguments[0]), **options) if ours else None


def _local_client(database: Path, options: str = "") -> MlflowClient:
    """Return a client that has the store open only during a call."""
    os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"
    if not event.contains(Engine, "do_connect", _connect):
        event.listen(Engine, "do_connect", _connect)
    return MlflowClient(f"{SQLITE}{_handle(database.parent)}/{database.name}{options}")


def _create_store(database: Path) -> None:
    """Build the schema aside, during a turn, so that a kill leaves no half of one under the store's name."""
    for torn in database.parent.glob(f".{glob.escape(database.name)}.{'[0-9a-f]' * 8}.partial*"):
        torn.unlink(missing_ok=True)
    # The default experiment's artifacts are placed by the working folder.
    with replacing(database) as fresh, chdir(database.parent):
        _local_client(fresh).search_experiments()


def _dataset(record: dict[str, Any], folder: Path) -> DatasetInput:
    """Describe the shards that a run trains on. Their digest is the parameter `data_hash`."""
    remote = is_url(record["data"])
    place = without_secrets(record["data"]) if remote else str(folder.resolve() / record["data"])
    kind = "local" if not remote else "s3" if place.startswith("s3:") else "http"
    source = json.dumps({"url" if kind == "http" else "uri": place})
    name = data_name(Described("", {}, place, str(folder.resolve())))
    profile = json.dumps({"known_classes": len(record["split"]["known"]), "split_hash": record["split"]["hash"]})
    dataset = Dataset(printable(name)[:_LONGEST_NAME], record["data_hash"], kind, source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])


def _described(tracked: Any) -> Described:
    params, tags = tracked.data.params, tracked.data.tags
    settings = {key: value for key, value in params.items() if key not in _NOT_SETTINGS}
    settings |= {"data": params["data_hash"], **({"classes": "auto"} if params["classes_estimated"] == "True" else {})}
    return Described(params["recipe"], settings, tags.get("data", ""), tags.get("folder", ""))


def _rename(client: MlflowClient, experiment: str) -> bool:
    """Name the experiment's newest thousand runs by what differs between them. Returns whether any name changed."""
    found = client.search_runs([experiment], f"tags.`{_ID_TAG}` != ''", max_results=1000)
    runs = [run for run in found if run.data.params.keys() >= {*_NOT_SETTINGS}]  # the rest are older, or just starting
    changed = False
    for run, whole in zip(runs, name_runs([_described(run) for run in runs]), strict=True):
        name = printable(whole)[:_LONGEST_NAME]
        if run.info.run_name == run.data.tags.get(_NAME_TAG) != name:
            client.log_batch(run.info.run_id, tags=[RunTag("mlflow.runName", name), RunTag(_NAME_TAG, name)])
            changed = True
    return changed


class MlflowRun:
    """The MLflow run that follows one folder."""

    def __init__(self, run: Run, uri: str) -> None:
        self._run, self._points, self._name = run, Points(run), uuid.uuid4().hex
        self._sent: dict[str, set[int]] = {}
        self._database: Path | None
        self._database, options = split_uri(uri) if uri.startswith(SQLITE) else (None, "")
        with self._turn():
            if self._database and not self._database.exists():
                _create_store(self._database)
            self._client = _local_client(self._database, options) if self._database else MlflowClient(uri)
            self._id = self._open()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep out whoever else sends this run, and every other job that shares its SQLite store."""
        with locked(self._run.folder / ".sync.lock"), turn_at(self._database) if self._database else nullcontext():
            yield

    def _experiment(self, name: str) -> str:
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                artifacts = (self._database.parent / ARTIFACTS).as_uri() if self._database else None
                return self._client.create_experiment(name, artifacts, _KIND)
            except MlflowException:
                if (experiment := self._client.get_experiment_by_name(name)) is None:  # else another job won
                    raise
        if experiment.lifecycle_stage == "deleted":
            self._restore_empty(experiment.experiment_id)
        if self._database:
            follow_move(self._database, experiment.experiment_id, experiment.artifact_location)
        return str(experiment.experiment_id)

    def _restore_empty(self, experiment: str) -> None:
        """MLflow keeps a deleted experiment's name taken. The runs that were deleted with it stay deleted."""
        deleted = self._client.search_runs([experiment], run_view_type=ViewType.DELETED_ONLY, max_results=50_000)
        self._client.restore_experiment(experiment)
        for run in deleted:
            self._client.delete_run(run.info.run_id)

    def _open(self) -> str:
        config, record, client = self._run.config(), self._run.record(), self._client
        experiment = self._experiment(config.tracking.experiment)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{record['id']}'")
        began = int(record["launches"][0]["time"] * 1000)
        tags = {_ID_TAG: record["id"], _NAME_TAG: "new run"}
        tracked = found[0] if found else client.create_run(experiment, began, tags, tags[_NAME_TAG])

        # MLflow refuses a parameter that changes, so whatever a resume may change is a tag.
        fixed = {key: value for key, value in config.flat().items() if not may_change(key)}
        fixed |= {"recipe": config.recipe, "split_hash": record["split"]["hash"], "data_hash": record["data_hash"]}
        fixed |= {"classes_estimated": bool((record["estimate"] or {}).get("used"))}
        changing = {key: value for key, value in record["launches"][-1].items() if key != "time" and value is not None}
        changing |= {
            "launches": len(record["launches"]),
            "data": record["data"],
            "folder": self._run.folder.resolve(),
        }
        client.log_batch(
            tracked.info.run_id,
            params=[Param(key, str(value)[:6000]) for key, value in fixed.items() if key not in tracked.data.params],
            tags=[RunTag(key, str(value)) for key, value in changing.items()],
        )
        if not (tracked.inputs and tracked.inputs.dataset_inputs):
            client.log_inputs(tracked.info.run_id, [_dataset(record, self._run.folder)])
        for _ in range(3):  # another job may have joined since the look that the names came from
            if not _rename(client, experiment):
                break
        return str(tracked.info.run_id)

    def _is_new(self, point: Point) -> bool:
        if point.name not in self._sent:
            self._sent[point.name] = {sent.step for sent in self._client.get_metric_history(self._id, point.name)}
        return point.step not in self._sent[point.name]

    def send(self) -> None:
        """Send what the folder has gained. Each batch takes a turn of its own, so that other jobs get theirs."""
        points, sender = self._points.read(), self._run.folder / ".sync.last"
        for start in range(0, len(points), _BATCH):
            with self._turn():
                if not sender.exists() or sender.read_text() != self._name:  # a `sync` has sent points meanwhile
                    self._sent.clear()
                    sender.write_text(self._name)
                if new := list(filter(self._is_new, points[start : start + _BATCH])):
                    metrics = [Metric(name, value, round(time * 1000), step) for name, value, time, step in new]
                    self._client.log_batch(self._id, metrics)
                for point in new:
                    self._sent[point.name].add(point.step)

    def mark(self, status: str) -> None:
        if self._run.finished:
            return self._finish()
        with self._turn():
            if status == "RUNNING":
                self._client.update_run(self._id, status)
            elif status:
                self._client.set_terminated(self._id, status)

    def _finish(self) -> None:
        from .figures import draw_all

        run, client = self._run, self._client
        with tempfile.TemporaryDirectory() as scratch:
            draw_all(run.tallies(), Path(scratch))
            with self._turn():
                client.log_artifacts(self._id, scratch)
                for file in (run.config_file, run.results_file):
                    client.log_artifact(self._id, str(file))
                sizes = {file.path: file.file_size for file in client.list_artifacts(self._id)}
                if sizes.get(run.model_file.name) != run.model_file.stat().st_size:
                    client.log_artifact(self._id, str(run.model_file))
                client.set_terminated(self._id, "FINISHED", round(self._points.latest * 1000) or None)


def main(folder: str, parent: str) -> Any:
    """Follow the run until standard input gives a status and closes. Print why, if the last pass fails."""
    die_with(int(parent))
    os.nice(5)
    run, uri = Run(Path(folder)), os.environ["MLFLOW_TRACKING_URI"]
    copy, warned, pause = None, False, 0
    while True:
        last = bool(select.select([sys.stdin], [], [], pause)[0])
        try:
            if copy is None:
                copy = MlflowRun(run, uri)
                if not last and not run.finished:
                    copy.mark("RUNNING")
            copy.send()
            if last:
                return copy.mark(sys.stdin.read())
        except Exception as error:  # stores, servers and artifact back ends each have their own
            if last:
                print(without_secrets(str(error).partition("\n")[0])[:200] or type(error).__name__)
                return 1
            if not warned:
                warn(f"cannot reach MLflow at {without_secrets(uri)}. Training goes on, and it will be tried again.")
            copy, warned = None, True
        pause = PAUSE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
