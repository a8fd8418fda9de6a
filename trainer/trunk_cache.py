"""A frozen trunk's output for a few fixed views of each image, on disk.

Entries are found by the image's content, under a folder named after the trunk's weights and the
augmentation. So runs with other seeds, splits or methods share them. View 0 is the evaluation's.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..console import progress, say
from ..data.ids import Ids
from ..data.loading.augment.views import View
from ..data.loading.loader import Loader
from ..data.loading.pixels import upload
from ..data.loading.prefetch import ahead
from ..data.randomness import SampleRng
from ..data.shards.derived import own_images, places_in
from ..errors import Failed, TaxoscopeError
from ..inference.segments import cache_name, entry_type, is_intact, open_segment, write_segment
from ..methods.backbones.building import Backbone
from ..storage import cache_folder

Needs = list[tuple[Ids, int]]  # images, and how many views of each
_SEGMENT_BYTES, _SEGMENT_CHUNKS = 2**25, 16  # of one file, and so the most work that a kill can lose


class TrunkCache:
    """A `Supply` in float16. A whole backbone gives one feature an image, and those are held in memory."""

    def __init__(self, loader: Loader, backbone: Backbone, views: int, name: str | None = None) -> None:
        """With the `name` that a whole backbone's cache had before, the backbone is not run until it is needed."""
        self._loader, self._backbone, self._views = loader, backbone, views
        self._digests = loader.shards.index["digest"]
        shape: tuple[int, ...] = (backbone.width,)
        if name is None:
            with torch.no_grad():
                shape = tuple(
                    backbone.trunk(torch.zeros(1, 3, *[loader.views.size] * 2, device=loader.device)).shape[1:]
                )
        self._entry, self._whole = entry_type(shape), len(shape) == 1
        self.entry_bytes = self._entry.itemsize
        seen = (loader.views, loader.side, backbone.tail.input_kind) if backbone.tail else (loader.views.frame,)
        self.name = name or cache_name(backbone, *seen)
        self.folder = cache_folder(lasting=self._whole) / f"{'features' if self._whole else 'trunk'}-{self.name}"
        self.folder.mkdir(exist_ok=True)
        self._unique, self._copy_of = np.unique(self._digests, return_inverse=True)
        self._read: set[Path] = set()
        self._segments: list[tuple[Path, int]] = []  # with the offset of the first entry; too many to keep open
        self._where = np.full((views, len(self._unique), 2), -1, np.int32)  # a segment and its row, by view and digest
        self._features = np.empty((len(self._unique) * self._whole, *self._entry["tokens"].shape), np.float16)
        self.open()

    def _unread(self) -> list[tuple[int, Path]]:
        by_view = (sorted({*self.folder.glob(f"view-{view}-*.npy")} - self._read) for view in range(self._views))
        return [(view, path) for view, paths in enumerate(by_view) for path in paths]

    def open(self) -> Self:
        """Find what has been stored since the last call. Each file is read once."""
        while files := self._unread():  # more may appear meanwhile, since `predict` merges its small ones
            with progress("Opening the cache", len(files)) as show:
                for done, (view, path) in enumerate(files, 1):
                    self._read.add(path)
                    self._take(view, path)
                    show(done, "")
        return self

    def _take(self, view: int, path: Path) -> None:
        """Note a segment's entries for images that have none yet. A damaged one is removed, to be made again."""
        if (segment := open_segment(path, self._entry)) is None:
            return path.unlink(missing_ok=True)
        entries = np.asarray(segment)  # which is indexed faster than a memory map
        rows, places = places_in(self._unique, entries["digest"])
        if not (new := self._where[view, places, 0] < 0).any():
            return
        if not is_intact(entries, path):
            return path.unlink(missing_ok=True)
        rows, places = rows[new], places[new]
        self._where[view, places, 0], self._where[view, places, 1] = len(self._segments), rows
        self._segments.append((path, segment.offset))
        if self._whole:
            self._features[places] = entries["tokens"][rows]

    @torch.no_grad()
    def _store(self, ids: Ids, view: int, show: Callable[[int, str], None], done: int) -> None:
        images, size = self._loader.images(), self._loader.chunk_size
        kind: View = "weak" if view else "centre"

        def fetch(chunk: Ids) -> Any:
            return images.fetch(chunk, (kind,), [SampleRng.at(self._digests[chunk], "fixed view", view)])

        chunks = ahead(fetch, np.split(ids, range(size, len(ids), size)), depth=2)
        entries = np.empty(len(ids), self._entry)
        entries["digest"] = self._digests[ids]
        outputs = []
        for chunk in chunks:
            outputs.append(self._backbone.trunk(images.draw(chunk)[0]).half())
            show(done := done + len(outputs[-1]), "")
        entries["tokens"] = torch.cat(outputs).cpu().numpy()
        if not np.isfinite(entries["tokens"]).all():
            raise TaxoscopeError("model.backbone gives features that are not finite in float16. Check its weights.")
        write_segment(self.folder, view, entries)

    def _missing(self, needs: Needs) -> tuple[list[Ids], int]:
        """Return the images that each view lacks, without copies, and the number of entries that are wanted."""
        missing, wanted = [], 0
        for view in range(self._views):
            ids = np.sort(np.concatenate([ids if view < views else ids[:0] for ids, views in needs]))
            ids = np.sort(ids[np.unique(self._copy_of[ids], return_index=True)[1]])
            missing.append(ids[self._where[view, self._copy_of[ids], 0] < 0])
            wanted += len(ids)
        return missing, wanted

    def require_room(self, needs: Needs) -> int:
        """Return the number of entries that are missing, if the disk can take them."""
        missing = sum(map(len, self._missing(needs)[0]))
        if (size := missing * self.entry_bytes) > (free := shutil.disk_usage(self.folder).free):
            raise Failed(
                f"{self.folder} has no room for {size / 2**30:,.1f} GB: {free / 2**30:,.1f} GB is free. "
                "Set TAXOSCOPE_CACHE, or lower method.cache_views."
            )
        return missing

    def fill(
        self, needs: Needs, rank: int = 0, ranks: int = 1, told_to_stop: Callable[[], bool] = lambda: False
    ) -> None:
        """Store this rank's share of what is missing. `open` then finds all ranks' work."""
        per_segment = max(1, min(_SEGMENT_BYTES // self.entry_bytes, _SEGMENT_CHUNKS * self._loader.chunk_size))
        absent, wanted = self._missing(needs)
        work, missing = [], self.require_room(needs) if any(map(len, absent)) else 0
        for view, ids in enumerate(absent):
            mine = own_images(self._digests, ids, rank, ranks)
            work += [(mine[start : start + per_segment], view) for start in range(0, len(mine), per_segment)]
        if not self._whole:
            size, new = (count * self.entry_bytes / 2**30 for count in (wanted, missing))
            say(f"Trunk cache in {self.folder}: {size:.2f} GB, of which {new:.2f} GB is new.")
        elif missing:
            say(f"Embedding {missing:,} images. {wanted - missing:,} are already in {self.folder}.")
        with progress("Embedding" if self._whole else "Caching", sum(len(ids) for ids, _ in work)) as show:
            done = 0
            for ids, view in work:
                if told_to_stop():
                    return
                self._store(ids, view, show, done)
                done += len(ids)

    def fetch(self, ids: Ids, views: tuple[View, ...], rngs: list[SampleRng]) -> Any:
        """An image's weak views are stored ones in turn, the evaluation's among them."""
        places = self._copy_of[ids]
        if self._whole and self._where[0, places].min() >= 0:
            return self._features[places][None]
        drawn = cycle(rngs[0].permutations("stored views", self._views).T)
        tokens = np.empty((len(views), len(ids), *self._entry["tokens"].shape), np.float16)
        for place, kind in enumerate(views):
            where = self._where[0 if kind == "centre" else next(drawn), places]
            if where.min() < 0:
                raise Failed(f"Files have gone from {self.folder}. The same command makes them again.")
            for row, (segment, entry) in enumerate(where.tolist()):
                path, start = self._segments[segment]
                self._read_into(tokens[place, row], path, start + entry * self.entry_bytes)
        return tokens

    def _read_into(self, tokens: np.ndarray, path: Path, entry: int) -> None:
        """Read the tokens of the entry that starts at byte `entry` straight into their place in a batch."""
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            file.seek(entry + self._entry["digest"].itemsize)
            if file.readinto(tokens.data) == tokens.nbytes:
                return
        raise Failed(f"{path} has gone, or was cut short. The same command makes it again.")

    def blank(self) -> Tensor:
        return self.draw(np.zeros((1, *self._entry["tokens"].shape), np.float16))

    def draw(self, fetched: Any) -> Tensor:
        return upload(fetched, self._loader.device)
