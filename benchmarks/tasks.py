"""Seeded discovery tasks, drawn from photos of five fields at 224 pixels, CIFAR-100 at 126, and plain arrays."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from torch import Tensor

import taxoscope
from taxoscope.data.shards import Shards
from taxoscope.data.taxonomy import Taxonomy
from taxoscope.discovery.sphere import Sphere

SUPERCLASSES = Taxonomy.named("cifar100_superclasses")
PARENTS = {child: parent for parent, child in SUPERCLASSES.edges}
FIELDS = ("caltech", "cifar", "cub", "plankton", "camera_trap", "steel")
LONG = ("long", "rare", "long_none")


class Pool(NamedTuple):
    """Fully labelled images, with the features that `discover` will find in its cache."""

    shards: Shards
    side: int
    ids: np.ndarray
    features: Tensor

    @property
    def truth(self) -> np.ndarray:
        return self.shards.index["label"][self.ids]

    @property
    def tree(self) -> Taxonomy | None:
        manifest = self.shards.manifest
        if manifest.taxonomy:
            return Taxonomy(manifest.taxonomy)
        return SUPERCLASSES if set(manifest.classes) <= set(PARENTS) else None


class Task(NamedTuple):
    name: str
    features: Tensor
    classes: list[str]  # the known ones first
    known: int
    truth: np.ndarray
    labels: np.ndarray  # -1 where hidden
    pool: Pool | None = None
    rows: np.ndarray | None = None  # of the pool


def embedded(shards: Shards, ids: np.ndarray, side: int, **settings: object) -> Pool:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{image}.jpg" for image in ids]
        for file, content in zip(files, shards.read(ids), strict=True):
            file.write_bytes(content)
        features = taxoscope.embed(
            files, **{"backbone": "facebook/dinov2-small", "image_size": side, **settings}
        ).features
    return Pool(shards, side, ids, torch.from_numpy(features))


def open_pool(data: str, side: int, split: str | None = None, most: int | None = None) -> Pool:
    ids = np.arange(len((shards := Shards(data)).index))
    return embedded(
        shards, (np.split(ids, [shards.manifest.counts["train"]])[split == "test"] if split else ids)[:most], side
    )


def _long_tail(random: np.random.Generator, shape: str, count: int, known: int, largest: int) -> np.ndarray:
    """Down to 3 images. The known classes tend to be the common ones; in `rare` they all are."""
    if shape == "rare":
        return np.append(random.uniform(0.5, 0.7, known) * largest, np.geomspace(0.7 * largest, 3, count - known))
    return np.geomspace(largest, 3, count)[
        (np.arange(count) / count + random.normal(0, 0.45, count)).argsort().argsort()
    ]


def _as_it_comes(pool: Pool, source: str, shape: str, seed: int) -> Task:
    """Most of a field that has few classes, in its own proportions. The common classes tend to be known.

    A `large` task has up to 40 classes of up to 500 images, with a tenth of the known ones' labelled. In some, one
    class has ten times the images of any other.
    """
    random, names = np.random.default_rng(seed), pool.shards.manifest.classes
    shares = np.full(len(names), random.uniform(0.55, 1))
    if source == "large":
        shares *= (ranks := random.permutation(len(names))) < random.integers(16, 41)
        shares *= {"even": 1, "tail": 20 ** -(ranks / 40)}.get(shape, np.where(ranks, 0.1, 1))
    rows = random.permutation(np.flatnonzero(random.random(len(pool.truth)) < shares[pool.truth]))
    present, sizes = np.unique(pool.truth[rows], return_counts=True)
    order = np.argsort(random.normal(0, 1.5, len(sizes)) - np.log(sizes))
    truth, labels, given = order.argsort()[present.searchsorted(pool.truth[rows])], rows * 0 - 1, random.integers(8, 21)
    known = len(order) if "none" in shape else round(len(order) * random.uniform(0.45, 0.7))
    for label, size in enumerate(sizes[order[:known]]):
        shown = max(5, size // 10) if source == "large" else given
        labels[np.flatnonzero(truth == label)[: max(1, min(shown, size // 2))]] = label
    classes = [names[number] for number in present[order]]
    return Task(f"{source}-{shape}-{seed}", pool.features[rows], classes, known, truth, labels, pool, rows)


def draw(pool: Pool, source: str, shape: str, seed: int) -> Task:
    """`source` is `related` for whole CIFAR superclasses.

    `shape` is even, or tail (8 to 1), with 60% of the classes known; none, few or many, of novel classes; small or
    tiny, with under ten classes; long or rare, with a tail down to 3 images; or long_none, with no novel class.
    """
    if source in ("camera_trap", "steel", "large"):
        return _as_it_comes(pool, source, shape, seed)
    random, names, long = np.random.default_rng(seed), pool.shards.manifest.classes, shape in LONG
    bounds = {"small": (5, 10), "tiny": (3, 8)}.get(shape, (20 if long else 10, min(40, len(names)) + 1))
    count = int(random.integers(*bounds))
    chosen = random.permutation(names)[:count].tolist()
    if source == "related":
        groups = random.permutation(sorted({PARENTS[name] for name in names}))[: max(1, count // 5)]
        chosen = random.permutation([name for name in names if PARENTS[name] in groups]).tolist()
    count = len(chosen)
    known = {"none": count, "few": count - random.integers(1, 4), "many": round(0.3 * count)}.get(
        shape, round(0.6 * count)
    )
    tailed = long or shape == "tail"
    largest = (
        60 if source in ("caltech", "cub", "plankton") else int(random.choice([80, 100] if tailed else [40, 60, 100]))
    )
    largest = 24 if shape == "tiny" else largest
    sizes = largest * (8.0 if shape == "tail" else 1.0) ** -(random.permutation(count) / (count - 1))
    given = int(random.integers(8, 16))
    if long:
        known = count if shape == "long_none" else round(random.uniform(0.33, 0.6) * count)
        sizes, given = _long_tail(random, shape, count, known, largest), given - 4
    rows, truth, labels = [], [], []
    for number, (name, size) in enumerate(zip(chosen, sizes, strict=True)):
        shown = (min(given, max(3, round(size) // 2)) if long else given) * (number < known)
        own = random.permutation(np.flatnonzero(pool.truth == names.index(name)))[: max(round(size), shown + 4 - long)]
        shown = min(shown, len(own) - 1)
        rows += own.tolist()
        truth += [number] * len(own)
        labels += [number] * shown + [-1] * (len(own) - shown)
    order = random.permutation(len(rows))
    rows, truth, labels = (np.array(column)[order] for column in (rows, truth, labels))
    return Task(f"{source}-{shape}-{seed}", pool.features[rows], chosen, int(known), truth, labels, pool, rows)


def unlike(cifar: Pool, source: str, seed: int) -> Task:
    """Tasks that are unlike the others. A quarter have no novel class.

    `blobs` are tight, in 2 to 64 dimensions, and `noise` overlaps in 64, at times with one very common class.
    `digits` are scikit-learn's pixels. `broad` are CIFAR's superclasses.
    """
    random = np.random.default_rng(seed)
    count = 10 if source == "digits" else int(random.integers(4, 16))
    if source == "blobs":
        centres = random.normal(size=(count, random.choice([2, 3, 4, 8, 16, 64])))
        sizes = random.integers(15, 70) * random.choice([1, 3.0, 12.0]) ** -random.uniform(size=count)
        truth = random.permutation(np.repeat(np.arange(count), sizes.astype(int).clip(4)))
        rows = random.normal(centres[truth], min(pdist(centres)) * random.uniform(0.02, 0.15))
    elif source == "noise":
        sizes = random.integers(12, 80) * np.where(np.arange(count) == seed % count, random.choice([1, 12]), 1)
        truth = random.permutation(np.repeat(np.arange(count), sizes))
        rows = random.normal(random.normal(size=(count, 64))[truth], random.uniform(0.8, 2.4))
    else:
        rows, truth = load_digits(return_X_y=True)
        if source == "broad":
            parents = [PARENTS[name] for name in cifar.shards.manifest.classes]
            rows, truth = cifar.features.numpy(), np.unique(parents, return_inverse=True)[1][cifar.truth]
        truth = random.permutation(truth.max() + 1)[truth]
        kept = random.permutation(np.flatnonzero(truth < count))[: 70 * count]
        rows, truth = rows[kept], truth[kept]
    known = count if seed % 4 == 3 else min(count - 1, max(2, round(count * random.uniform(0.3, 0.8))))
    labels, given = np.full(len(truth), -1), random.integers(3, 14)
    for label in range(known):
        own = np.flatnonzero(truth == label)
        labels[own[: min(given, len(own) // 2)]] = label
    name, classes = f"{source}-{'none' if known == count else 'some'}-{seed}", list(map(str, range(count)))
    return Task(name, Sphere(rows, labels)(rows), classes, known, truth, labels)


def suite(pools: dict[str, Pool], shapes: list[str], seeds: range) -> Iterator[Task]:
    """Sources and shapes take turns."""
    sources = list(pools.items())
    for turn, seed in enumerate(seeds):
        source, pool = sources[turn % len(sources)]
        yield draw(pool, source, shapes[turn // len(sources) % len(shapes)], seed)


def open_pools(folder: str, tuning: bool) -> dict[str, Pool]:
    """`folder` has shards named as in `FIELDS`. Tuning takes CIFAR's training images, and reports its test ones."""
    pools = {name: open_pool(f"{folder}/{name}", 224) for name in FIELDS if name != "cifar"}
    small = open_pool(f"{folder}/cifar", 126, "train" if tuning else "test", 10_000)
    return {"caltech": pools["caltech"], "cifar": small, "related": small} | pools


def field_of(task: Task) -> str:
    source = task.name.partition("-")[0]
    return "cifar" if source in ("related", "broad", "large") else source


def write_folder(task: Task, root: Path) -> dict[str, int]:
    """As a user would have it. Returns the hidden class of each unlabelled photo, by its path."""
    hidden = {}
    images = task.pool.shards.read(task.pool.ids[task.rows])
    for number, (content, label, truth) in enumerate(zip(images, task.labels, task.truth, strict=True)):
        path = f"{task.classes[label] if label >= 0 else 'unlabelled'}/{number}.jpg"
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
        if label < 0:
            hidden[path] = int(truth)
    return hidden
