"""The features that `discover` and `embed` keep, for a predictor that meets its images a few at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..console import progress
from ..data.loading.pixels import as_floats, upload
from ..data.shards.manifest import digest
from ..data.sources.images import Frame
from ..methods.backbones.building import Backbone
from ..storage import cache_folder
from .segments import cache_name, entry_type, is_intact, open_segment, write_segment

FULL = 256  # entries of a file that is left alone
MOST_SMALL = 16  # files, beyond which they are merged
_SMALL = "small"  # in their names


class _Index:
    """Where the digests of some files are."""

    def __init__(self, digests: dict[Path, np.ndarray]) -> None:
        self.paths = list(digests)
        self._starts = np.cumsum([0, *map(len, digests.values())])
        joined = np.concatenate([np.empty(0, np.uint64), *digests.values()])
        self._order = joined.argsort()
        self._sorted = joined[self._order]

    def find(self, wanted: np.ndarray) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
        """Files, each with places in `wanted` and its own rows for them."""
        at = self._sorted.searchsorted(wanted)
        places = np.flatnonzero(at < self._sorted.searchsorted(wanted, "right"))
        rows = self._order[at[places]]
        files = self._starts.searchsorted(rows, "right") - 1
        for file in np.unique(files):
            yield self.paths[file], places[files == file], rows[files == file] - self._starts[file]


class FeatureCache:
    """If its folder cannot be read or written, features are computed all the same."""

    def __init__(self, backbone: Backbone, frame: Frame, device: torch.device) -> None:
        self._backbone, self._frame, self._device = backbone, frame, device
        self._name, self._entry = f"features-{cache_name(backbone, frame)}", entry_type((backbone.width,))
        self._digests, self._checked = dict[Path, np.ndarray](), set[Path]()
        self._full, self._small = _Index({}), _Index({})  # apart, so that a new small file costs little

    @property
    def _folder(self) -> Path:
        return cache_folder(lasting=True) / self._name

    def _refresh(self) -> None:
        paths = sorted(self._folder.glob("view-0-*.npy"))
        unread = [path for path in paths if path not in self._digests]
        with progress("Opening the cache", len(unread)) as show:
            for done, path in enumerate(unread, 1):
                if (segment := open_segment(path, self._entry)) is not None:
                    self._digests[path] = np.array(segment["digest"])
                show(done, "")
        digests = {path: self._digests[path] for path in paths if path in self._digests}
        self._digests, self._checked = digests, self._checked & digests.keys()
        self._small = _Index({path: own for path, own in digests.items() if _SMALL in path.name})
        if list(full := {path: own for path, own in digests.items() if _SMALL not in path.name}) != self._full.paths:
            self._full = _Index(full)

    def _sound(self, path: Path) -> np.ndarray | None:
        if (segment := open_segment(path, self._entry)) is None or not (
            path in self._checked or is_intact(segment, path)
        ):
            path.unlink(missing_ok=True)
            return None
        self._checked.add(path)
        return segment

    def _store(self, fresh: list[np.ndarray]) -> None:
        """Empties `fresh`."""
        merged = self._small.paths if len(self._small.paths) >= MOST_SMALL else []
        with suppress(OSError):
            entries = np.concatenate([*fresh, *(own for own in map(self._sound, merged) if own is not None)])
            self._folder.mkdir(exist_ok=True)
            write_segment(self._folder, 0, entries, _SMALL * (len(entries) < FULL))
            for path in merged:
                path.unlink(missing_ok=True)
        fresh.clear()

    def _features(self, stored: list[bytes], fresh: list[np.ndarray]) -> Tensor:
        entries, missing = np.empty(len(stored), self._entry), np.ones(len(stored), bool)
        entries["digest"] = np.array([digest(image) for image in stored], np.uint64)
        for index in (self._full, self._small):
            for path, places, rows in index.find(entries["digest"]):
                with suppress(OSError):
                    if (segment := self._sound(path)) is not None:
                        entries[places], missing[places] = segment[rows], False
        if missing.any():
            framed = np.stack([self._frame.cut(stored[place]) for place in np.flatnonzero(missing)])
            entries["tokens"][missing] = self._backbone(as_floats(framed, self._device)).half().cpu().numpy()
            fresh.append(entries[missing & np.isfinite(entries["tokens"]).all(axis=1)])
            if sum(map(len, fresh)) >= FULL:
                self._store(fresh)
        return upload(entries["tokens"].copy(), self._device)

    @contextmanager
    def opened(self) -> Iterator[Callable[[list[bytes]], Tensor]]:
        """Yield what gives the features of some stored images. New ones are kept, however the block ends."""
        with suppress(OSError):
            self._refresh()
        fresh: list[np.ndarray] = []
        try:
            yield lambda stored: self._features(stored, fresh)
        finally:
            if any(map(len, fresh)):
                self._store(fresh)
