"""Finding out which ranks have a folder in common: one path may be a node's own disk, or everyone's."""

import uuid
from contextlib import suppress
from pathlib import Path

from ...storage import refresh
from .group import Group


def ranks_sharing(folder: Path, group: Group) -> list[int]:
    """Return the ranks, this one among them, to which `folder` is the same folder. All ranks must call this.

    Each leaves a marker there, and those that see the same first marker belong together. A rank that cannot
    write there is alone.
    """
    if group.ranks.count == 1:
        return [0]
    prefix = f".rank-{group.control.exchange(uuid.uuid4().hex)[0]}-"
    marker, first = folder / f"{prefix}{group.ranks.index}", -1 - group.ranks.index
    with suppress(OSError):
        marker.touch()
    try:
        group.control.exchange(None)
        with suppress(OSError):
            refresh(folder)
            if marker.exists():
                first = min(int(path.name.removeprefix(prefix)) for path in folder.glob(f"{prefix}*"))
        return [rank for rank, seen in enumerate(group.control.exchange(first)) if seen == first]
    finally:
        with suppress(OSError):
            marker.unlink()
