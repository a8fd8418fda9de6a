"""Where each photo lies on the map."""

import hashlib
from contextlib import suppress

import numpy as np

from ...storage import cache_folder, replacing
from .subject import Subject

SIDE = 1000


def _tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # slow to import, and most runs draw no map

    if len(features) < 4 or np.ptp(features, axis=0).max() < 1e-6:
        points = np.linspace((0.3, 0.5), (0.7, 0.5), len(features))
    else:
        perplexity = min(30, (len(features) - 1) / 3)
        points = TSNE(perplexity=perplexity, max_iter=450, angle=0.7, random_state=0).fit_transform(features)
        points = (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-9)
    return np.round(points * SIDE).astype(np.int16)


def layout(subject: Subject) -> np.ndarray:
    """From 0 to `SIDE`. A map of frozen features is cached, so photos keep their places while only labels change."""
    assigned = subject.assigned
    if assigned.space is None:
        return _tsne(assigned.features)
    digests = subject.shards.index["digest"][assigned.ids[assigned.mapped]]
    order = digests.argsort(kind="stable")
    name = f"maps/{assigned.space}-{hashlib.sha256(digests[order].tobytes()).hexdigest()[:16]}.xy"
    with suppress(OSError, ValueError):
        return np.fromfile(cache_folder(lasting=True) / name, "<i2").reshape(len(order), 2)[order.argsort()]
    points = _tsne(assigned.features[order])
    with suppress(OSError):
        (file := cache_folder(lasting=True) / name).parent.mkdir(exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_bytes(points.astype("<i2").tobytes())
    return points[order.argsort()]
