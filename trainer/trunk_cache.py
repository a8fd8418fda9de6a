"""A frozen trunk's output for a few fixed views of each image, kept in the cache.

Entries are found by the image's content, under a name made from the trunk's weights and the
augmentation. So runs with other seeds, splits or methods share them. View 0 is the evaluation's.
"""

from collections.abc import Callable, Iterator
from itertools import chain, cycle
from math import prod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..cache import Store
from ..console import progress, say, warn
from ..data.ids import Ids
from ..data.loading.augment.views import View
from ..data.loading.loader import Loader
from ..data.loading.pixels import upload
from ..data.loading.prefetch import ahead
from ..data.randomness import SampleRng
from ..data.shards.derived import lacking, own_images
from ..errors import Failed, TaxoscopeError
from ..inference.feature_cache import cache_name
from ..methods.backbones.building import Backbone

Needs = list[tuple[Ids, int]]  # images, and how many views of each


class TrunkCache:
    """A `Supply` in float16, which computes whatever the cache lacks when it is drawn.

    A `whole` backbone gives one feature an image, and those are held in memory.
    """

    def __init__(self, loader: Loader, backbone: Backbone, views: int, name: str | None = None) -> None:
        """With the `name` that a whole backbone's cache had before, the backbone is not run until it is needed."""
        self._loader, self._backbone, self._views = loader, backbone, views
        self._digests, shape = loader.shards.index["digest"], torch.Size([backbone.width])
        if name is None:
            with torch.no_grad():
                shape = backbone.trunk(torch.zeros(1, 3, *[loader.views.size] * 2, device=loader.device)).shape[1:]
        self._shape, self.whole, self.entry_bytes = tuple(shape), len(shape) == 1, 2 * prod(shape)
        seen = (loader.views, loader.side, backbone.tail.input_kind) if backbone.tail else (loader.views.frame,)
        self.name = name or cache_name(backbone, *seen)
        self._store = Store(f"{'features' if self.whole else 'trunk'}-{self.name}", lasting=self.whole)
        self.folder, self._features = self._store.folder, dict[int, bytes]()
        self.open()

    def _keys(self, ids: Ids, views: Ids | int) -> list[int]:
        keys: list[int] = (self._digests[ids] + np.asarray(views, np.uint64)).ravel().tolist()
        return keys

    def open(self) -> Self:
        """Find what has been stored since the last call."""
        self._store.refresh()
        if self.whole:
            self._features |= self._store.get([key for key in self._digests.tolist() if key not in self._features])
        return self

    @torch.no_grad()
    def _compute(self, ids: Ids, view: int) -> Iterator[dict[int, bytes]]:
        """Yield the entries for one view of `ids`, a chunk at a time."""
        if not len(ids):
            return
        images, size = self._loader.images(), self._loader.chunk_size
        kind: View = "weak" if view else "centre"

        def fetch(chunk: Ids) -> tuple[Ids, Any]:
            return chunk, images.fetch(chunk, (kind,), [SampleRng.at(self._digests[chunk], "fixed view", view)])

        for chunk, fetched in ahead(fetch, (ids[start : start + size] for start in range(0, len(ids), size)), depth=2):
            outputs = self._backbone.trunk(images.draw(fetched)[0]).half()
            if not outputs.isfinite().all():
                raise TaxoscopeError("model.backbone gives features that are not finite in float16. Check its weights.")
            yield dict(zip(self._keys(chunk, view), map(np.ndarray.tobytes, outputs.cpu().numpy()), strict=True))

    def _missing(self, needs: Needs) -> tuple[list[Ids], int]:
        """Return the images that each view lacks, without copies, and the number of entries that are wanted."""
        missing, wanted = [], 0
        for view in range(self._views):
            keys = self._keys(ids := np.concatenate([ids if view < views else ids[:0] for ids, views in needs]), view)
            missing.append(lacking(ids, keys, self._features if self.whole else self._store.locate(keys)))
            wanted += len(set(keys))
        return missing, wanted

    def require_room(self, needs: Needs) -> int:
        """Return the number of missing entries, for a dry run, whose estimate holds only if they can all be kept."""
        missing = sum(map(len, self._missing(needs)[0]))
        if not self.whole and (size := missing * self.entry_bytes) > (free := self._store.room()):
            raise Failed(
                f"{self.folder} has no room for {size / 2**30:,.1f} GB: {free / 2**30:,.1f} GB is free, so the trunk "
                "would run in every step. Set TAXOSCOPE_CACHE, or lower method.cache_views."
            )
        return missing

    def fill(
        self, needs: Needs, rank: int = 0, ranks: int = 1, told_to_stop: Callable[[], bool] = lambda: False
    ) -> None:
        """Store this rank's share of what is missing, as far as there is room. `open` then finds all ranks' work."""
        absent, wanted = self._missing(needs)
        missing, mine = sum(map(len, absent)), [own_images(self._digests, ids, rank, ranks) for ids in absent]
        if not self.whole:
            size, new = (count * self.entry_bytes / 2**30 for count in (wanted, missing))
            say(f"Trunk cache in {self.folder}: {size:.2f} GB, of which {new:.2f} GB is new.")
        elif missing:
            say(f"Embedding {missing:,} images. {wanted - missing:,} are already in {self.folder}.")
        done, written = 0, True
        with progress("Embedding" if self.whole else "Caching", sum(map(len, mine))) as show:
            try:
                for entries in chain.from_iterable(map(self._compute, mine, range(self._views))):
                    self._features |= entries if self.whole else {}
                    written &= self._store.put(entries)
                    show(done := done + len(entries), "")
                    if told_to_stop() or not (written or self.whole):
                        break
            finally:
                if not (self._store.flush() and written):
                    warn(f"{self.folder} is full or read-only, so work will be repeated. Set TAXOSCOPE_CACHE.")

    def fetch(self, ids: Ids, views: tuple[View, ...], rngs: list[SampleRng]) -> Any:
        """An image's weak views are stored ones in turn, the evaluation's among them."""
        if self.whole:
            return ids, np.zeros_like(ids)[None], self._features
        drawn = cycle(rngs[0].permutations("stored views", self._views).T)
        stored_views = np.stack([np.zeros_like(ids) if kind == "centre" else next(drawn) for kind in views])
        found = self._store.get(keys := self._keys(ids, stored_views))
        if lost := set(keys) - found.keys():  # Another rank may have computed them again.
            found |= self._store.refresh().get(lost)
        return ids, stored_views, found

    def blank(self) -> Tensor:
        return upload(np.zeros((1, *self._shape), np.float16), self._loader.device)

    def draw(self, fetched: Any) -> Tensor:
        ids, stored_views, found = fetched
        for view in range(self._views):
            wanted = ids[(stored_views == view).any(axis=0)]
            for entries in self._compute(lacking(wanted, self._keys(wanted, view), found), view):
                found |= entries
                self._store.put(entries)
        outputs = np.frombuffer(bytearray().join([found[key] for key in self._keys(ids, stored_views)]), np.float16)
        return upload(outputs.reshape(*stored_views.shape, *self._shape), self._loader.device)
