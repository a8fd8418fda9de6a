"""A run's folder: its files, its lock and its log. See docs/formats.md."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..errors import TaxoscopeError
from ..storage import locked, parse_json, replacing, write_json
from ..urls import without_secrets
from .config import Config, validate

FORMAT = 1


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.json"
        self.record_file = folder / "run.json"
        self.metrics_file = folder / "metrics.jsonl"
        self.results_file = folder / "results.json"
        self.tallies_file = folder / "evaluation.npz"
        self.model_file = folder / "model.safetensors"
        self.taxonomy_file = folder / "taxonomy.csv"
        self.checkpoints = folder / "checkpoints"
        self.report_file = folder / "report.html"
        # The rest belong to `discover`.
        self.survey_file = folder / "survey.npz"
        self.assignments_file = folder / "assignments.csv"
        self.issued_file = folder / ".issued.csv"  # the same, where nobody edits it
        self.doubts_file = folder / "doubtful_labels.csv"
        self.skipped_file = folder / "skipped.csv"
        self.edits_file = folder / "edits.csv"
        self.table_file = folder / ".labels.csv"
        self.input_file = folder / ".input"
        self.photos, self.staging, self.rounds = folder / ".photos", folder / ".staging", folder / "rounds"

    @property
    def tables(self) -> list[Path]:
        """What a user may pass back to the next round."""
        return [self.assignments_file, self.taxonomy_file, self.doubts_file, self.edits_file, self.table_file]

    @property
    def products(self) -> list[Path]:
        """All else that a round makes. The first two are what mark it as finished and as started."""
        marks, logs = [self.results_file, self.record_file], [self.config_file, self.metrics_file, self.tallies_file]
        learned = [self.model_file, self.checkpoints, self.survey_file]
        return [*marks, *logs, *learned, self.report_file, self.issued_file, self.skipped_file, self.photos]

    def earlier(self) -> list["Run"]:
        """The rounds before this one, oldest first."""
        numbers = sorted(int(path.name) for path in self.rounds.glob("*") if path.name.isdecimal())
        return [Run(self.rounds / str(number)) for number in numbers]

    @property
    def started(self) -> bool:
        return self.record_file.is_file() and self.config_file.is_file()

    @property
    def finished(self) -> bool:
        return self.results_file.is_file() and self.model_file.is_file()

    def require(self) -> "Run":
        if not self.started:
            if past := self.earlier():
                raise TaxoscopeError(f"{self.folder}'s new round has not begun. The last is in {past[-1].folder}.")
            problem = "is not a run" if self.folder.exists() else "does not exist"
            raise TaxoscopeError(f"{self.folder} {problem}. Give the folder that --run named.")
        return self

    def require_model(self) -> Path:
        if not self.model_file.is_file():
            raise TaxoscopeError(f"{self.require().folder} is not finished. Run its command again first.")
        return self.model_file

    def refuse_foreign(self) -> None:
        """A run may take a new folder, an empty one or its own."""
        if self.folder.exists() and not self.record_file.is_file() and not self.input_file.is_file():
            ours = (".", self.record_file.name, self.survey_file.name)  # another rank may be starting the run just now
            occupied = not self.folder.is_dir() or any(not p.name.startswith(ours) for p in self.folder.iterdir())
            if occupied and not self.record_file.is_file():
                raise TaxoscopeError(f"{self.folder} exists and is not a run. Give --run a new folder.")

    def lock(self) -> AbstractContextManager[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        busy = f"Another job is training in {self.folder}. Wait for it, stop it, or give --run a new folder."
        return locked(self.folder / ".lock", busy)

    def record(self) -> dict[str, Any]:
        return parse_json(self.record_file.read_bytes(), self.record_file, FORMAT)

    def config(self) -> Config:
        self.record()  # refuses a newer format by name, before its keys look like mistakes
        return validate(parse_json(self.config_file.read_bytes(), self.config_file))

    def results(self) -> dict[str, Any]:
        return parse_json(self.results_file.read_bytes(), self.results_file)

    def describe(self, config: Config, record: Mapping[str, Any]) -> None:
        settings = config.model_dump(mode="json")
        settings["tracking"]["uri"] = config.tracking.uri and without_secrets(config.tracking.uri)
        write_json(self.record_file, {"format": FORMAT, **record})
        write_json(self.config_file, settings)

    def log(self, line: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def lines(self, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The whole lines from byte `offset`, and the offset after them. A kill may have torn the last."""
        if not self.metrics_file.exists():
            return [], offset
        with self.metrics_file.open("rb") as file:
            file.seek(offset)
            whole = [line for line in file if line.endswith(b"\n")]
        # A node that lost power can leave zeros where its last lines were.
        return [parse_json(line, self.metrics_file) for line in whole if 0 not in line], offset + sum(map(len, whole))

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, because it is about to be done again."""
        kept = [line for line in self.lines()[0] if line["step"] < step or (line["step"] == step and "loss" in line)]
        with replacing(self.metrics_file) as scratch:
            scratch.write_text("".join(json.dumps(line) + "\n" for line in kept))
