"""`taxoscope.embed`: the features that `discover` clusters, without a run."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.ids import UNLABELLED, Ids
from ..data.loading.augment.views import Views
from ..data.loading.loader import Loader
from ..data.loading.pixels import square_side
from ..data.shards import Shards
from ..data.shards.opening import is_shards
from ..data.shards.pack import write_folder
from ..data.shards.pool import Pool
from ..data.sources.images import stored_side
from ..data.split import Pools
from ..errors import TaxoscopeError, explained
from ..inference.devices import best_device
from ..inference.predictor import Images, open_images
from ..methods.discover.network import discovery_backbone
from ..trainer import recipes
from ..trainer.device.hardware import decode_workers
from .features import feature_cache, read_features
from .options import default_backbone


class Embedding(NamedTuple):
    paths: list[str]
    features: NDArray[np.float32]  # a row of unit length for each path


@contextmanager
def _packed(images: Images, image_size: int, skip_bad: bool) -> Iterator[tuple[Shards, Ids]]:
    """Shards as `discover` packs them, since the cache knows an image by its bytes there. Ids are in given order."""
    if isinstance(images, str | os.PathLike) and is_shards(os.fspath(images)):
        shards = Shards(os.fspath(images))
        yield shards, np.arange(len(shards.index))
        return
    with open_images(images) as source, tempfile.TemporaryDirectory() as folder:
        if not source:
            raise TaxoscopeError("The list of images is empty. Give at least one, or a folder.")
        source.labels[:], source.edges = UNLABELLED, ()
        write_folder(
            Path(folder), source, None, None, stored_side(image_size), skip_bad, None, Pool(Path(folder), source)
        )
        shards, ids = Shards(folder), defaultdict(list)
        for image, path in enumerate(shards.paths()):
            ids[path].append(image)
        yield shards, np.array([ids[path].pop() for path in source.paths() if ids[path]])


@explained()
def embed(
    images: Images,
    backbone: str | Path | None = None,
    image_size: int | None = None,
    *,
    skip_bad: bool = False,
    whole_frame: bool | None = None,
) -> Embedding:
    """The `paths` of the images, relative to their folder, and their `features`, which are `discover`'s own.

    `images` is a file, a folder, shards, a PIL image, or a list of files and PIL images. `backbone`, `image_size` and
    `whole_frame` are the settings of those names, and default to `discover`'s. The two share one cache.
    """
    given = {
        "model.backbone": backbone and str(backbone),
        "model.image_size": image_size,
        "augment.whole_frame": whole_frame,
    }
    given = {key: value for key, value in given.items() if value is not None}
    config = recipes.load("discover", {} if backbone else default_backbone(), given)
    size = config.model.image_size
    with _packed(images, size, skip_bad) as (shards, ids):
        with torch.random.fork_rng(devices=[]):  # a network draws weights before it loads the pretrained ones
            network = discovery_backbone(config.model, finetune=False)
        pools = Pools(labelled=ids[:0], unlabelled=ids, labels=np.full(len(ids), UNLABELLED), known=())
        views, side = Views(config.augment, size), square_side(size, shards.manifest.longest_side)
        loader = Loader(shards, pools, views, side, config.seed, best_device(), 0, 1, decode_workers())
        cache = feature_cache(loader, network, config.train.precision)
        cache.fill([(ids, 1)])
        paths, features = list(shards.paths()), read_features(replace(loader, cached=cache.open()), ids)
    return Embedding([paths[image] for image in ids], features.numpy())
