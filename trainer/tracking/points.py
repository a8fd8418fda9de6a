"""The numbers in a run's folder as points of curves, each with the time at which it was measured."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...records.run import Run


class Point(NamedTuple):
    name: str
    value: float
    time: float  # seconds since the epoch
    step: int


def _points(line: dict[str, Any], prefix: str, time: float, step: int) -> list[Point]:
    numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
    return [Point(prefix + name, value, time, step) for name, value in numbers.items() if name not in ("step", "time")]


class Points:
    """Reads each point once, while the run's files grow."""

    def __init__(self, run: Run) -> None:
        self._run, self._offset, self._step = run, 0, 0
        self._launches = run.record()["launches"]
        self._samples: dict[Path, tuple[int, int]] = {}  # the bytes and the lines that have been read of a node's file
        self.latest = 0.0  # the time of the last line of metrics.jsonl that has been read

    def _estimated_time(self, line: dict[str, Any]) -> float:
        """Earlier releases logged no time. A line follows the last one, or its launch, by the time of its steps."""
        launches = self._launches
        launch = [launches[0], *(one for one in launches if one.get("from_step", 0) < line["step"])][-1]
        return float(max(self.latest, launch["time"]) + line.get("step_seconds", 0) * (line["step"] - self._step))

    def _metrics(self) -> Iterator[Point]:
        lines, self._offset = self._run.lines(self._offset)
        for line in lines:
            self.latest = line["time"] if "time" in line else self._estimated_time(line)
            self._step = line["step"] if "loss" in line else self._step
            yield from _points(line, "", self.latest, line["step"])

    def _system(self, path: Path) -> Iterator[Point]:
        """A sample's step is the number of its line. Torn lines are passed over, as are a dropped round's."""
        offset, count = self._samples.get(path, (0, 0))
        with path.open("rb") as file:
            file.seek(offset)
            whole = [line for line in file if line.endswith(b"\n")]
        self._samples[path] = offset + sum(map(len, whole)), count + len(whole)
        for step, text in enumerate(whole, count):
            with suppress(ValueError, KeyError, TypeError):
                if (line := json.loads(text))["time"] >= self._launches[0]["time"]:
                    yield from _points(line, f"system/{path.stem}/", float(line["time"]), step)

    def read(self) -> list[Point]:
        """Return the points that have been written since the last call."""
        nodes = sorted(self._run.system.glob("node*.jsonl"))
        return [*self._metrics(), *(point for path in nodes for point in self._system(path))]
