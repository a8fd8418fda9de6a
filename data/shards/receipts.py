"""Notes of the packing work that is finished, by which a killed `pack` resumes."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ...storage import replacing


class Receipts:
    """A receipt is found by a description of the work, so one for other input or other options is never found."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def _file(self, work: object) -> Path:
        return self._folder / f"{hashlib.sha256(ascii(work).encode()).hexdigest()}.json"

    def find(self, work: object) -> Any:
        try:
            return json.loads(self._file(work).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def give(self, work: object, outcome: Any) -> None:
        with replacing(self._file(work)) as scratch:
            scratch.write_text(json.dumps(outcome))
