"""Running the next round beside the server, and what it changed."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from ...records.rounds import DiscoveryRun
from ..annotations.replay import Assignments

_STAGES = {"Found ": 0.3, "Embedding ": 0.4, "Clustering ": 0.55, "Estimated ": 0.8}  # how far a round is at each line


class Update:
    """It is the command that a user would type, so it has the same checks, and outlives a kill of the server."""

    def __init__(self, run: DiscoveryRun, photos: Path, skip_bad: bool) -> None:
        self._log = log = run.folder / ".update.log"
        command = [sys.executable, "-P", "-m", "taxoscope", "discover", str(photos), "--run", str(run.folder.resolve())]
        command += ["--skip-bad"] * skip_bad
        with log.open("wb") as file:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=file)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def describe(self) -> dict[str, Any]:
        running, lines = self.running, self._log.read_text(errors="replace").splitlines()
        done = max((share for start, share in _STAGES.items() for line in lines if line.startswith(start)), default=0.1)
        failed = not running and self._process.returncode != 0
        first = next((n for n, line in enumerate(lines) if failed and line.startswith("Error: ")), -1)
        return {
            "running": running,
            "done": done,
            "line": "\n".join(lines[first:]) or "Starting",
            "unreadable": failed
            and any(line.startswith("Error: Cannot read") and "--skip-bad" in line for line in lines),
            "failed": failed,
            "warnings": [line for line in lines if line.startswith("Warning: ")],
        }


def what_changed(before: Assignments, after: Assignments) -> tuple[dict[int, str | None], dict[str, Any]]:
    """Return the earlier category of each photo that is in another than the page last showed, and a summary."""
    was = dict(zip(before.round.inputs.contents, (before.names[n] for n in before.category.tolist()), strict=True))
    now = zip(map(was.get, after.round.inputs.contents), (after.names[n] for n in after.category.tolist()), strict=True)
    moved = {image: (old, new) for image, (old, new) in enumerate(now) if old != new}
    earlier, later = ({name for name, size in zip(s.names, s.sizes, strict=True) if size} for s in (before, after))
    flows = Counter(moved.values())
    order = sorted(moved, key=lambda image: (-flows[moved[image]], str(moved[image])))
    return {image: moved[image][0] for image in order}, {
        "photos": len(moved),
        "flows": [{"from": old, "to": new, "photos": count} for (old, new), count in flows.most_common()],
        "appeared": sorted(later - earlier),
        "gone": sorted(earlier - later),
    }
