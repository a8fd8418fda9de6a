"""Running the next round beside the server, and what it changed."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from ...records.run import Run
from .sorting import Sorting

_STAGES = {"Found ": 0.3, "Embedding ": 0.4, "Surveying ": 0.55, "Estimated ": 0.8}  # how far a round is at each line


class Update:
    """It is the command that a user would type, so it has the same checks, and outlives a kill of the server."""

    def __init__(self, run: Run, photos: Path, log: Path) -> None:
        self._log = log
        command = [sys.executable, "-P", "-m", "taxoscope", "discover", str(photos), "--run", str(run.folder.resolve())]
        with log.open("wb") as file:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=file)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def describe(self) -> dict[str, Any]:
        running, lines = self.running, self._log.read_text(errors="replace").splitlines()
        done = max((share for start, share in _STAGES.items() for line in lines if line.startswith(start)), default=0.1)
        failed = not running and self._process.returncode != 0
        return {
            "running": running,
            "done": done,
            "line": lines[-1] if lines else "Starting",
            "failed": failed,
            "warnings": [line for line in lines if line.startswith("Warning: ")],
        }


def what_changed(before: Sorting, after: Sorting) -> tuple[list[int], dict[str, Any]]:
    """The photos that are in another category than the page last showed, and a summary."""
    was = {before.round.key(image)[0]: before.names[number] for image, number in enumerate(before.category.tolist())}
    now = (
        (image, was.get(after.round.key(image)[0]), after.names[n]) for image, n in enumerate(after.category.tolist())
    )
    moved = [(image, old, new) for image, old, new in now if old != new]
    earlier, later = ({name for name, size in zip(s.names, s.sizes, strict=True) if size} for s in (before, after))
    flows = Counter((old, new) for _, old, new in moved).most_common(12)
    return [image for image, _, _ in moved], {
        "photos": len(moved),
        "flows": [{"from": old, "to": new, "photos": count} for (old, new), count in flows],
        "appeared": sorted(later - earlier),
        "gone": sorted(earlier - later),
    }
