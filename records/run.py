"""A run's folder: its files, its lock and its log. See docs/formats.md."""

import json
import time
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel, Field

from ..errors import NewerFormat, TaxoscopeError
from ..storage import locked, parse_json, read_checked, replacing, require_utf8, write_json
from ..urls import without_secrets
from .config import Config, validate
from .migrations.settings import upgraded_settings

FORMAT = 3
_REMAKE = "Remove it and run the run's command again, which writes it anew."


class _Split(BaseModel):
    hash: str
    known: list[str]


class _Launch(BaseModel):
    time: float


class _Estimate(BaseModel):
    classes: int
    range: tuple[int, int]
    curve: list[tuple[int, float]]
    used: bool


class _Record(BaseModel):
    id: str = Field(pattern="^[0-9a-f]{32}$")
    launches: list[_Launch] = Field(min_length=1)
    data: str
    data_hash: str
    estimate: _Estimate | None
    tree: list[tuple[str, str]] | None
    split: _Split
    model: dict[str, Any]
    settings: dict[str, Any] | None = None  # as in config.json


class _Settings(BaseModel):
    """Without these, the defaults would pass for the run's own."""

    model: dict[str, Any]
    method: dict[str, Any]
    train: dict[str, Any]


class _Results(BaseModel):
    protocol: str
    all: float | None
    seen: float | None
    novel: float | None
    images: int
    scored_on: str
    split_hash: str
    estimate: _Estimate | None = None


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.json"
        self.record_file = folder / "run.json"
        self.metrics_file = folder / "metrics.jsonl"
        self.system = folder / "system"  # a file of samples for each node
        self.results_file = folder / "results.json"
        self.tallies_file = folder / "evaluation.npz"
        self.model_file = folder / "model.safetensors"
        self.taxonomy_file = folder / "taxonomy.csv"
        self.checkpoints = folder / "checkpoints"
        self.report_file = folder / "report.html"

    @property
    def products(self) -> list[Path]:
        """What a launch makes. The first two mark the run as finished and as started."""
        marks, logs = [self.results_file, self.record_file], [self.config_file, self.metrics_file, self.system]
        return [*marks, *logs, self.tallies_file, self.model_file, self.checkpoints, self.report_file]

    @property
    def reserved(self) -> list[Path]:
        """Every path in the folder that the run may write."""
        return [*self.products, self.taxonomy_file]

    @property
    def started(self) -> bool:
        return self.record_file.is_file()

    @property
    def finished(self) -> bool:
        return self.results_file.is_file() and self.model_file.is_file()

    def require(self) -> Self:
        require_utf8(self.folder)
        if not self.started:
            problem = "is not a run" if self.folder.exists() else "does not exist"
            raise TaxoscopeError(f"{self.folder} {problem}. Give the folder that --run named.")
        return self

    def require_model(self) -> Path:
        if not self.model_file.is_file():
            raise TaxoscopeError(f"{self.require().folder} is not finished. Run its command again first.")
        return self.model_file

    def _is_ours(self) -> bool:
        try:
            return self.started and bool(self.record())
        except NewerFormat:
            raise
        except TaxoscopeError as error:
            raise TaxoscopeError(f"{error} Or, if this is no run of yours, give --run a new folder.") from None

    def refuse_foreign(self) -> None:
        """A run may take a new folder, its own, or one that has only hidden files which it would never touch."""
        require_utf8(self.folder)
        if not self.folder.exists():
            return
        reserved = self.reserved
        occupied = not self.folder.is_dir() or any(
            path in reserved or not path.name.startswith(".") for path in self.folder.iterdir()
        )
        if occupied and not self._is_ours():  # in this order, since another rank may be starting the run just now
            raise TaxoscopeError(f"{self.folder} exists and is not a run. Give --run a new folder.")

    def lock(self) -> AbstractContextManager[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        busy = f"Another job is training in {self.folder}. Wait for it, stop it, or give --run a new folder."
        return locked(self.folder / ".lock", busy)

    def record(self) -> dict[str, Any]:
        return read_checked(self.record_file, _Record, FORMAT)

    def _settings(self) -> dict[str, Any]:
        record = self.record()  # refuses a newer format by name, before its keys look like mistakes
        if self.config_file.exists():
            settings = read_checked(self.config_file, _Settings)
        elif not (settings := record.get("settings") or {}):
            raise TaxoscopeError(
                f"{self.config_file} is missing, so nothing says what the run's settings were. Restore it, or give "
                "--run a new folder."
            )
        return upgraded_settings(settings, record, self.folder)

    def config(self) -> Config:
        settings = self._settings()
        try:
            return validate(settings)
        except TaxoscopeError as error:
            raise TaxoscopeError(f"{self.config_file} is damaged. Restore it. {error}") from None

    def results(self) -> dict[str, Any]:
        return read_checked(self.results_file, _Results, remedy=_REMAKE)

    def tallies(self) -> dict[str, np.ndarray]:
        with suppress(OSError, ValueError, EOFError, TypeError, BadZipFile, zlib.error, NotImplementedError):
            with np.load(self.tallies_file, allow_pickle=False) as stored:
                tallies = dict(stored)
            if {"classes", "images_target"} <= tallies.keys():
                return tallies
        raise TaxoscopeError(
            f"{self.tallies_file} is missing or damaged. Remove {self.results_file.name} beside it and run the run's "
            "command again, which writes both anew."
        )

    def describe(self, config: Config, record: Mapping[str, Any]) -> None:
        settings = config.model_dump(mode="json")
        settings["tracking"]["uri"] = config.tracking.uri and without_secrets(config.tracking.uri)
        if self.started:  # An earlier format's settings are upgraded before the record says that they are.
            write_json(self.config_file, settings)
        write_json(self.record_file, {**record, "format": FORMAT, "settings": settings})
        write_json(self.config_file, settings)

    def log(self, line: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps({**line, "time": round(time.time(), 3)}) + "\n")

    def lines(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines from byte `offset`, and the offset after them. A kill may have torn the last."""
        if not self.metrics_file.exists():
            return [], offset
        with self.metrics_file.open("rb") as file:
            file.seek(offset)
            whole = [line for line in file if line.endswith(b"\n")]
        # A node that lost power can leave zeros where its last lines were.
        remedy = "Remove the damaged line."
        lines = [parse_json(line, self.metrics_file, remedy=remedy) for line in whole if 0 not in line and line.strip()]
        if not all(isinstance(line.get("step"), int) for line in lines):
            raise TaxoscopeError(f"{self.metrics_file} has a line with no step. {remedy}")
        return lines, offset + sum(map(len, whole))

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, because it is about to be done again."""
        kept = [line for line in self.lines()[0] if line["step"] < step or (line["step"] == step and "loss" in line)]
        with replacing(self.metrics_file) as scratch:
            scratch.write_text("".join(json.dumps(line) + "\n" for line in kept))
