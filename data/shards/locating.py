"""From what `--data` names to shards: ours, an index that `pack --in-place` wrote, or tars that need an index."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from ...errors import Failed, TaxoscopeError, Unreachable
from ...storage import cache_folder
from ..sources.patterns import absolute, shown
from .indexing import ensure_index, names_tars
from .reading import Shards
from .workers import ALONE, Team


class Data(NamedTuple):
    """What a process needs to open shards at once, when `make_ready` has been called in this or another one."""

    name: str  # as it was given, so perhaps with credentials
    index_folder: Path | None = None  # for tars that have none of their own

    def open(self, expected: bool = False) -> Shards:
        """If the data was there before, as `expected` says, a silent server is a failure, which Slurm tries again."""
        try:
            return Shards(str(self.index_folder), tars=self.name) if self.index_folder else Shards(self.name)
        except Unreachable as error:
            raise Failed(str(error)) if expected else error from None


def spare_index(name: str, label_key: str | None, shared: Path | None = None) -> Path:
    """Return a folder for an index that no run owns: in the node's cache, or hidden in a folder that is `shared`."""
    mark = hashlib.sha256(ascii((absolute(name), label_key)).encode()).hexdigest()[:16]
    return shared / f".tar-index-{mark}" if shared else cache_folder() / f"tar-index-{mark}"


def make_ready(name: str, index: Path, label_key: str | None, team: Team = ALONE, fixed: bool = False) -> Data:
    """Index tars in the folder `index`, or check that they are as they were indexed. `fixed` forbids a new index."""
    if names_tars(name):
        ensure_index(name, index, label_key, team, fixed)
        return Data(name, index)
    shards = Data(name).open(expected=fixed)
    if label_key not in (None, shards.label_key):
        raise TaxoscopeError(
            f"--label-key is for other people's tars, and the labels of {shown(name)} were fixed by `pack`. "
            "Leave it out."
        )
    if shards.tars:
        shards.tars.check(team, expected=fixed)
    return Data(name)
