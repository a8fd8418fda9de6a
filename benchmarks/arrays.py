"""How long `CategoryDiscovery` takes to fit, and how it does beside k-means that is told the number of classes.

python -m benchmarks.arrays            5,000 rows of 384, for which the target is 20 s on two cores
python -m benchmarks.arrays accuracy   blobs of several widths, and the pixels of scikit-learn's digits
python -m benchmarks.arrays size       20,000 and 200,000 rows of 384, beside Faiss's k-means
"""

import resource
import sys
import time
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import confusion_matrix

from taxoscope import CategoryDiscovery
from taxoscope.evaluation.scores import score

from .judging import found_classes
from .measuring import report
from .tasks import Task

ROWS, WIDTH, TARGET_SECONDS = 5_000, 384, 20


def _labels(truth: np.ndarray) -> np.ndarray:
    """The first half of the classes are known, and a fifth of their rows are labelled."""
    return np.where((truth < (truth.max() + 1) // 2) & (np.arange(len(truth)) % 5 == 0), truth, -1)


def _scores(truth: np.ndarray, found: np.ndarray) -> dict[str, float | None]:
    """Of the unlabelled rows."""
    hidden = _labels(truth) < 0
    scores = score(confusion_matrix(truth[hidden], found[hidden]), (truth.max() + 1) // 2, "gcd")
    return {name: scores[name] for name in ("all", "novel")}


def _fit(rows: np.ndarray, truth: np.ndarray, classes: Any = "auto") -> dict[str, Any]:
    began, used = time.perf_counter(), time.process_time()
    model = CategoryDiscovery(classes).fit(rows, _labels(truth))
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - used}
    return {**times, "categories": model.n_categories_, **_scores(truth, model.labels_)}


def speed() -> dict[str, Any]:
    """More categories make the search longer."""
    sets = {n: make_blobs(ROWS, WIDTH, centers=n, cluster_std=12, random_state=0) for n in (20, 100)}
    fits = {f"{n}_classes": _fit(rows.astype(np.float32), truth) for n, (rows, truth) in sets.items()}
    return {"rows": ROWS, "width": WIDTH, "target_seconds": TARGET_SECONDS, **fits}


def accuracy() -> dict[str, Any]:
    sets = {f"blobs_{n}": make_blobs(1_000, n, centers=10, cluster_std=0.3, random_state=0) for n in (2, 8, 64, 2048)}
    return {
        name: {
            "auto": _fit(rows, truth),
            "told": _fit(rows, truth, 10),
            "k_means": _scores(truth, KMeans(10, n_init=10, random_state=0).fit_predict(rows)),
        }
        for name, (rows, truth) in (sets | {"digits": load_digits(return_X_y=True)}).items()
    }


def _at_size(count: int) -> dict[str, Any]:
    """There is a class for every 200 rows. Half are known, and a tenth are new ones of 20 rows."""
    import faiss

    random, classes, rare = np.random.default_rng(0), count // 200, count // 2000
    truth = np.append(np.arange(count - 20 * rare) % (classes - rare), np.arange(classes - rare, classes).repeat(20))
    rows = random.standard_normal((classes, WIDTH), np.float32)[truth := random.permutation(truth)]
    rows += random.standard_normal(rows.shape, np.float32)
    labels, began = np.where((truth < classes // 2) & (random.random(count) < 0.1), truth, -1), time.perf_counter()
    chosen, seconds = CategoryDiscovery().fit_predict(rows, labels), time.perf_counter() - began
    peak, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, time.perf_counter()
    faiss.Kmeans(WIDTH, classes, niter=25, max_points_per_centroid=count).train(rows)
    found = found_classes(Task("", rows, [], classes // 2, truth, labels), chosen)[0][-rare:]
    figures = {"seconds": seconds, "over_k_means": seconds / (time.perf_counter() - began), "peak_gb": peak}
    return figures | {"categories": int(chosen.max()) + 1, "rare_found": 100 * found.mean()}


def size() -> dict[str, Any]:
    small, large = _at_size(20_000), _at_size(200_000)
    return {"20_000": small, "200_000": large, "growth": large["seconds"] / small["seconds"]}


if __name__ == "__main__":
    report({"accuracy": accuracy, "size": size, "": speed}["".join(sys.argv[1:])]())
