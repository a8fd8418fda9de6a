"""The model that answers for a run, and the corrections that lie over it."""

from pathlib import Path

from ..inference.rows import Overlay
from ..records.migrations.rounds import lacks_shards
from ..records.rounds import DiscoveryRun
from .annotations.corrections import current_answers
from .annotations.round import has_answers


def current_model(location: Path) -> tuple[Path, Overlay | None]:
    """Return the file of a finished run's model. A model that is named by its file answers as it was stored."""
    if location.is_file():
        return location, None
    model_file = (run := DiscoveryRun(location)).require_model()
    if not has_answers(run) or lacks_shards(run):
        return model_file, None
    current = current_answers(run)
    return current.round.run.model_file, current.overlay()
