"""`taxoscope.load` and `taxoscope predict`: a stored model on new images."""

import io
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..console import progress, say
from ..data.faults import find_faults
from ..data.ids import Ids
from ..data.inspection import RECORD, inspect_image
from ..data.loading.augment.views import View, Views
from ..data.loading.pixels import Squares, as_floats, upload
from ..data.loading.prefetch import ahead
from ..data.quality import limits_for
from ..data.randomness import SampleRng
from ..data.shards.opening import open_source, report_unreadable, scratch_source
from ..data.shards.workers import ALONE, Team
from ..data.sources.content import content_hash, content_key
from ..data.sources.images import NOMINAL, Unreadable, bare_copy, stored_side, to_square
from ..data.sources.levels import find_levels
from ..data.sources.source import Item, Source
from ..errors import explained, require_path
from ..kernels.collectives import Ranks
from ..methods.settings import DiscoverSettings
from ..processes import cores
from .answers import Answerer, Answers
from .devices import best_device, has_bfloat16
from .feature_cache import FeatureCache
from .predictions import is_stream, require_free, skipped_file, write_predictions
from .rows import Assignment, Overlay
from .stored import load_categoriser

Images = str | Path | Image.Image | Iterable[str | Path | Image.Image]


@contextmanager
def open_images(images: Images) -> Iterator[Source]:
    listed = [images] if isinstance(images, Image.Image) else images
    # A column of paths is a list. A table, or an array of more dimensions, is refused whole.
    if isinstance(listed, str) or not isinstance(listed, Iterable) or getattr(listed, "ndim", 1) != 1:
        with open_source(require_path(images), purpose="predict") as source:
            yield source
        return
    with scratch_source() as source:
        for number, image in enumerate(listed):
            if isinstance(image, Image.Image):
                content, plain = io.BytesIO(), image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
                image.save(content, "PNG" if plain else "TIFF", exif=image.getexif(), compress_level=1)
                source.spool(content.getvalue(), str(number), None, "train")
            else:
                source.add(Item(path := require_path(image), path), None, "train")
        yield source


class Predictor:
    """A finished run's model. `categories` names its answers, the known classes first."""

    def __init__(
        self,
        model_file: Path,
        trust_code: bool = False,
        device: torch.device | None = None,
        team: Team = ALONE,
        overlay: Overlay | None = None,
    ) -> None:
        """The ranks of a `team` share the images of each call, which they must all make."""
        self._classifier, self._description = load_categoriser(model_file, trust_code)
        self._team, self._overlay = team, overlay or Overlay()
        self._description = self._description.under(overlay)
        self._device, self._answerer = device or best_device(), Answerer(self._description)
        self._classifier.to(self._device).backbone.mixed_precision = self._description.bfloat16 and has_bfloat16(
            self._device
        )
        self._views = Views(self._description.augment, self._description.architecture.image_size)
        self.categories: list[str] = list(dict.fromkeys(self._description.categories))
        frozen = isinstance(method := self._description.method, DiscoverSettings) and not method.finetune
        self._cache = FeatureCache(self._classifier.backbone, self._views.frame, self._device) if frozen else None

    def _draw(self, stored: list[bytes], images: Ids, views: tuple[View, ...]) -> Tensor:
        centre = as_floats(np.stack([self._views.frame.cut(image) for image in stored]), self._device)[None]
        if len(views) == 1:
            return centre
        pixels, aspects = zip(*(to_square(image, self._description.decoded_side) for image in stored), strict=True)
        squares = Squares(upload(np.stack(pixels), self._device).permute(0, 3, 1, 2), np.array(aspects))
        rngs = [SampleRng.at(images, "adaptation", view) for view in range(1, len(views))]
        return torch.cat([centre, self._views.draw(squares, views[1:], rngs)])

    def _fill_in(self, column: np.ndarray, own: np.ndarray, ranks: Ranks) -> None:
        """Add the other ranks' rows to this one's `own`. Each leaves zeros elsewhere, so a sum of bytes joins them."""
        raw = column.view(np.uint8).reshape(len(column), -1)
        raw[:] = ranks.sum(upload(raw * own[:, None], self._device)).cpu().numpy()

    @torch.no_grad()
    def _answer(self, source: Source, adapt: bool, skip_bad: bool) -> tuple[Iterator[Assignment], dict[str, str]]:
        """Images pass through a few at a time. Adaptation takes them shuffled, since folders sort them.

        Returns the rows, and what is wrong with the images that cannot be read.
        """
        views = self._classifier.views_to_adapt() if adapt else ("centre",)
        order, size = np.arange(len(source)), 256 if self._device.type == "cuda" else 16
        if adapt:
            order, size = SampleRng.at(order, "stream").uniform("order").argsort(), self._description.batch_size
        answers, contents, bad = Answers.empty(len(source)), np.zeros(len(source), np.uint64), {}
        records, ranks = np.zeros(len(source), RECORD), Ranks(self._team.rank, self._team.size)
        starts = range(0, len(source), size)
        starts = starts[ranks.share(len(starts))]  # These are whole batches, so answers do not depend on the ranks.

        own = self._description.levels
        levels = NOMINAL if own is None else find_levels(source, range(len(source)), own)

        def read(image: int, item: Item) -> bytes | None:
            def hashed() -> bytes:
                contents[image] = content_hash(raw := item.read())
                return raw

            try:
                stored = bare_copy(hashed, stored_side(self._views.size), levels)[0]
            except Unreadable as error:
                bad[item.path] = str(error)
                return None
            records[image] = inspect_image(stored)
            return stored

        cache = self._cache.opened() if self._cache else nullcontext()
        workers = ThreadPoolExecutor(self._team.workers or cores())
        with workers as pool, progress("Predicting", len(source)) as show, cache as features:

            def fetch(start: int) -> tuple[int, Ids, list[bytes]]:
                images = order[start : start + size]
                stored = list(pool.map(read, images, map(source.item, images)))
                return start, images[[image is not None for image in stored]], list(filter(None, stored))

            for start, images, stored in ahead(fetch, starts, depth=2):
                if stored and (skip_bad or not bad):  # otherwise only the list of bad images is still wanted
                    drawn = features(stored)[None] if features else self._draw(stored, images, views)
                    scores = self._classifier.adapted(drawn, None)[0] if adapt else self._classifier(drawn[0])
                    for column, values in zip(answers, self._answerer(scores), strict=True):
                        column[images] = values.cpu().numpy()
                show(start * ranks.count, "")
        kept = answers.category >= 0
        if ranks.count > 1:
            bad = {path: reason for found in self._team.exchange(bad) for path, reason in found.items()}
            for column in (*answers, contents, records):
                self._fill_in(column, kept, ranks)
            self._fill_in(kept, kept, ranks)
        paths, answers = list(compress(source.paths(), kept)), Answers(*(part[kept] for part in answers))
        return self._rows(paths, contents[kept], answers, records[kept]), bad

    def _rows(
        self, paths: list[str], contents: np.ndarray, answers: Answers, records: np.ndarray
    ) -> Iterator[Assignment]:
        """A model that has stored no limits of quality judges these images against each other."""
        limits = self._description.quality_limits or limits_for(records["measures"])
        faults = find_faults(records, paths, limits, np.zeros(len(paths)))
        keys, answers = (content_key(int(hashed)) for hashed in contents), answers.shared_by_copies(faults.copy_of)
        yield from self._answerer.assignments(paths, keys, answers, faults, self._overlay)

    @explained()
    def predict(self, images: Images, *, adapt: bool = False, skip_bad: bool = False) -> list[Assignment]:
        """A dictionary for each image, with the columns of `assignments.csv`.

        `images` is a file, a folder, shards, a PIL image, or a list of files and PIL images.
        """
        with open_images(images) as source:
            if not source:
                return []
            rows, bad = self._answer(source, adapt, skip_bad)
            report_unreadable(bad, len(source), skip_bad)
            return list(rows)

    @explained()
    def write(self, images: Images, out: str | Path, *, adapt: bool = False, skip_bad: bool = False) -> Path:
        """As `predict`, into a table, for any number of images."""
        require_free(out := Path(out), skip_bad)
        with open_images(images) as source:
            out.parent.mkdir(parents=True, exist_ok=True)
            rows, bad = self._answer(source, adapt, skip_bad)
            report_unreadable(bad, len(source), skip_bad, None if is_stream(out) else skipped_file(out))
            if self._team.rank == 0:
                write_predictions(out, rows, bad)
        say(f"Wrote {len(source) - len(bad):,} assignments to {out}.{source.note()}")
        return out
