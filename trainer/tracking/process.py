"""Running the MLflow logger in a process of its own, where a slow or dead server cannot hold up a step."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...console import say, warn
from ...errors import Failed, Stopped
from ...processes import BYSTANDERS, stop_signals_held
from ...records.config import TrackingSettings
from ...records.run import Run
from ...urls import without_secrets
from .local_store import DATABASE, SQLITE, split_uri, store_uri

SERVER_PATIENCE, FILE_PATIENCE = 20, 300  # seconds that the end of a launch waits for the logger
SLOWEST_UPLOAD = 2**21  # bytes a second; the wait is longer by what the model takes at this rate


def tracking_uri(run: Run, settings: TrackingSettings) -> str:
    if not (uri := settings.uri or os.environ.get("MLFLOW_TRACKING_URI")):
        return store_uri(run.folder.resolve().parent / DATABASE)
    if uri.startswith(SQLITE):
        return store_uri(*split_uri(uri))
    return store_uri(Path(uri)) if ":" not in uri and uri.endswith(".db") else uri


class LoggerProcess:
    def __init__(self, run: Run, uri: str) -> None:
        self._run, self._uri = run, uri
        environment = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the logger has its own patience
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
            "MLFLOW_LOGGING_LEVEL": "ERROR",
            "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
            **os.environ,
            "MLFLOW_TRACKING_URI": uri,  # not an argument, which other users could read
        }
        command = [
            sys.executable,
            "-P",
            "-m",
            "taxoscope.trainer.tracking.mlflow_logger",
            str(run.folder.resolve()),
            str(os.getpid()),
        ]
        with stop_signals_held():  # a signal to the whole job must leave the logger time to catch up
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
            )
        BYSTANDERS.add(self._process.pid)

    def finish(self, status: str, patience: float | None) -> None:
        """Send the rest, and mark the run with `status` unless it has results."""
        try:
            problem = self._process.communicate(status, patience)[0].strip()
        except subprocess.TimeoutExpired:
            problem = "no answer in time"
        finally:
            self._process.kill()
            self._process.wait()
            BYSTANDERS.discard(self._process.pid)
        if self._process.returncode:
            shown = without_secrets(self._uri)
            raise Failed(
                f"MLflow at {shown} is behind ({problem}). The run's own files are complete. "
                f"When it is reachable, run `taxoscope sync {self._run.folder}`."
            )


@contextmanager
def tracked(run: Run, settings: TrackingSettings, enabled: bool = True) -> Iterator[None]:
    """Send the run to MLflow while the block runs. Whatever goes wrong with that is a warning."""
    if not (enabled and settings.enabled):
        yield
        return
    if importlib.util.find_spec("mlflow") is None:
        warn("MLflow is not installed, so this run is not tracked. Set tracking.enabled=false to silence this.")
        yield
        return
    uri = tracking_uri(run, settings)
    say(f"Tracked in MLflow at {without_secrets(uri)}.")
    logger, status = LoggerProcess(run, uri), "FAILED"
    try:
        yield
    except Stopped:
        status = "KILLED"
        raise
    finally:
        try:
            upload = run.model_file.stat().st_size / SLOWEST_UPLOAD if run.finished else 0
            logger.finish(status, upload + (FILE_PATIENCE if uri.startswith(SQLITE) else SERVER_PATIENCE))
        except Failed as error:
            warn(str(error))


def sync(run: Run) -> None:
    """MLFLOW_TRACKING_URI comes first here: it can hold the credentials that the run's files leave out."""
    stored = run.config().tracking
    uri = tracking_uri(run, stored.model_copy(update={"uri": os.environ.get("MLFLOW_TRACKING_URI") or stored.uri}))
    LoggerProcess(run, uri).finish("", patience=None)
    say(f"MLflow at {without_secrets(uri)} is up to date.")
