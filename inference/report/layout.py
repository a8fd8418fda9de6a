"""Where each photo lies on the map."""

import numpy as np

from ...cache import cached
from ...data.shards.manifest import digest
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
    key = digest(assigned.space.encode() + digests[order].tobytes())
    points = cached("maps", key, lambda: _tsne(assigned.features[order]).astype("<i2").tobytes())
    return np.frombuffer(points, "<i2").reshape(len(order), 2)[order.argsort()]
