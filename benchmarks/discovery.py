"""`discover`'s clustering in six fields, not told K, beside release 2 and beside Ward's method, which is told K.

python -m benchmarks.discovery FIELDS [--weights FILE] [--first-seed N] [--ablate | --slips SHARE | --whole-cifar]

FIELDS holds shards named caltech, cifar, cub, plankton, camera_trap and steel. Pack CUB with its tree. With the FILE
that `tools.fit_clustering` wrote, each field gets weights that never saw it. Nothing was tuned on seeds below 1,000.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage

from taxoscope.evaluation.scores import score
from taxoscope.methods.clustering.graph import sums_by
from taxoscope.methods.clustering.model import predictions
from taxoscope.methods.clustering.pipeline import Clustering, cluster
from taxoscope.methods.clustering.placement import ancestry_of, deepest_likely
from taxoscope.methods.clustering.tuning import TUNING, Tuning

from .judging import Figures, category_figures, confidence_figures, confusion, meanings
from .tasks import Task, field_of, open_pool, open_pools, suite, unlike

RELEASE_2 = "b5d0cc6"
SHAPES = ["even", "tail", "long", "rare", "even", "tail", "long", "rare", "none", "long_none"]
_IN_RELEASE_2 = """
import sys, numpy as np, taxoscope
for file in sys.argv[1:]:
    model = taxoscope.CategoryDiscovery().fit(*np.load(file).values())
    np.savez(file, model.labels_, model.confidence_)
"""


def by_release_2(tasks: list[Task]) -> list[Figures]:
    """Its code is taken from this repository's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE_2], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        files = [f"{folder}/{number}.npz" for number in range(len(tasks))]
        for task, file in zip(tasks, files, strict=True):
            np.savez(file, task.features, task.labels)
        command, environment = [sys.executable, "-c", _IN_RELEASE_2, *files], os.environ | {"PYTHONPATH": folder}
        subprocess.run(command, cwd=folder, env=environment, check=True)
        found = zip(tasks, (list(np.load(file).values()) for file in files), strict=True)
        return [category_figures(task, own[0]) | confidence_figures(task, *own) for task, own in found]


def by_ward(task: Task) -> Figures:
    chosen = fcluster(linkage(task.features.numpy(), "ward"), len(task.classes), "maxclust") - 1
    return category_figures(task, chosen) if task.known < len(task.classes) else {}


def later_batch(task: Task) -> dict[str, np.ndarray]:
    """Return other rows of the pool: of classes that the task lacks, and of its own in their proportions."""
    numbers = np.array([task.pool.shards.manifest.classes.index(name) for name in task.classes])
    spare = np.setdiff1d(np.arange(len(task.pool.ids)), task.rows)
    truth, sizes = task.pool.truth[spare], np.bincount(task.truth)
    familiar = [spare[truth == number][: round(size / 4)] for number, size in zip(numbers, sizes, strict=True)]
    return {"unseen": spare[~np.isin(truth, numbers)][:500], "familiar": np.concatenate(familiar)}


def _familiarity(task: Task, found: Clustering) -> Figures:
    batches = {name: task.pool.features[rows] for name, rows in later_batch(task).items() if len(rows) >= 30}
    flags = {name: [part.unfamiliar for part in predictions(*found[:2], rows)] for name, rows in batches.items()}
    return {f"{name} called unfamiliar, %": 100 * float(torch.cat(own).float().mean()) for name, own in flags.items()}


def placement_figures(task: Task, main: np.ndarray, places: list[str]) -> tuple[float, float]:
    """Return the percentage of new categories under a true ancestor, and the CPB of their `places`.

    That is the share of the task's classes that a place rules out if it is right, and otherwise 0.
    """
    tree = task.pool.tree
    above = [{tree.names[node] for node in tree.paths[tree.index[name]]} for name in task.classes]
    right = np.array([place in above[label] for place, label in zip(places, main[task.known :], strict=True)])
    return 100 * right.mean(), 100 * fmean(right * [fmean(place not in own for own in above) for place in places])


def centroids_of(task: Task, found: Clustering) -> torch.Tensor:
    rows = F.normalize(task.features[found.counted] - found.head.centre)
    return F.normalize(sums_by(found.memory.categories, rows, len(found.head.prototypes)))


def _placement(task: Task, found: Clustering, tuning: Tuning) -> Figures:
    whole, known, centroids = task.pool.tree, tuple(task.classes[: task.known]), centroids_of(task, found)
    tree, main = whole.keeping(known), np.resize(meanings(task, found.ranked[:, 0].numpy()), len(centroids))
    ours = deepest_likely(tree, ancestry_of(tree, known, centroids, tuning)[task.known :], tuning)
    nearest = (centroids[task.known :] @ centroids[: task.known].T).argmax(dim=1).tolist()
    copied = [whole.names[whole.parents[whole.index[known[number]]]] for number in nearest]
    names = ("under a true ancestor, %", "CPB of the places", "the nearest class's parent: true, %", "and its CPB")
    return dict(zip(names, placement_figures(task, main, ours) + placement_figures(task, main, copied), strict=True))


def by_clustering(task: Task, tuning: Tuning) -> Figures:
    found = cluster(task.features, torch.from_numpy(task.labels), None, tuning)
    chosen, count, (low, high) = found.ranked[:, 0].numpy(), len(task.classes), found.estimate["range"]
    figures = category_figures(task, chosen) | confidence_figures(task, chosen, found.chances[:, 0].numpy())
    figures |= {"range holds K, %": 100 * (low <= count <= high), "range's width, % of K": 100 * (high - low) / count}
    figures |= {} if found.hidden_label_accuracy is None else {"self-check, %": found.hidden_label_accuracy}
    if task.pool:
        figures |= _familiarity(task, found)
        figures |= _placement(task, found, tuning) if task.pool.tree and chosen.max() >= task.known else {}
    return figures


def with_slips(task: Task, tuning: Tuning, share: float) -> Figures:
    """Give that `share` of the labels another known class, and judge the doubtful labels. A class keeps its first."""
    random, labels = np.random.default_rng(0), task.labels.copy()
    free = np.setdiff1d(np.flatnonzero(labels >= 0), np.unique(labels, return_index=True)[1])
    slips = random.choice(free, max(1, round(share * len(free))), replace=False)
    labels[slips] = (labels[slips] + random.integers(1, task.known, len(slips))) % task.known
    found = cluster(task.features, torch.from_numpy(labels), None, tuning)
    rows, suggestions, chances = (part.numpy() for part in found.doubts)
    figures = {"slips listed, %": 100 * np.isin(slips, rows).mean()}
    right = (meanings(task, found.ranked[:, 0].numpy())[suggestions] == task.truth[rows]) & np.isin(rows, slips)
    return figures | (
        {"doubts right, %": 100 * right.mean(), "their chance, %": 100 * chances.mean()} if len(rows) else {}
    )


def means(tasks: list[Task], outcomes: Iterable[Figures]) -> dict[str, dict[str, float]]:
    """Return each figure's mean over the tasks of each source, and the mean of those."""
    values = defaultdict(lambda: defaultdict(list))
    for task, figures in zip(tasks, outcomes, strict=True):
        for name, value in figures.items():
            values[name][task.name.partition("-")[0]].append(value)
    rows = {name: {source: fmean(own) for source, own in row.items()} for name, row in values.items()}
    return {name: row | {"mean": fmean(row.values())} for name, row in rows.items()}


def tabulate(tasks: list[Task], methods: dict[str, Iterable[Figures]]) -> None:
    tables = {method: means(tasks, outcomes) for method, outcomes in methods.items()}
    sources = [*dict.fromkeys(task.name.partition("-")[0] for task in tasks), "mean"]
    print(f"\n{'':56}", *(f"{source:>11}" for source in sources))
    for name in next(iter(tables.values())):
        for method, row in ((method, table[name]) for method, table in tables.items() if name in table):
            print(f"{name:36}{method:20}", *(f"{row[s]:11.2f}" if s in row else 11 * " " for s in sources), flush=True)


def ablations(tuning: Tuning) -> dict[str, Tuning]:
    """Return `tuning` without each rule that a number turns off."""
    off = {"label_weight": 1, "label_evidence": 0, "prior_power": 0, "first_odds": tuning.least_odds, "strictness": 0}
    off |= {"splits": 0}
    return {"ours": tuning} | {f"no {name}": tuning._replace(**{name: value}) for name, value in off.items()}


def whole_cifar(folder: str) -> None:
    """Half of the classes are known, a tenth of their training images have labels, and the test images are scored."""
    train, test = (open_pool(f"{folder}/cifar", 126, split) for split in ("train", "test"))
    shown = (train.truth < 50) & (np.random.default_rng(0).random(len(train.truth)) < 0.1)
    found = cluster(train.features, torch.from_numpy(np.where(shown, train.truth, -1)))
    chosen = torch.cat([part.logits.argmax(dim=1) for part in predictions(found.head, found.memory, test.features)])
    print(found.estimate["classes"], found.estimate["range"], score(confusion(test.truth, chosen.numpy()), 50, "ossl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fields")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ablate", action="store_true", help="compare with ablations, and not with the baselines")
    parser.add_argument("--slips", type=float, help="spoil this share of the labels, and judge the doubtful ones")
    parser.add_argument("--whole-cifar", action="store_true", help="cluster all of CIFAR-100 instead")
    if (given := parser.parse_args()).whole_cifar:
        return whole_cifar(given.fields)
    pools, first = open_pools(given.fields, tuning=given.first_seed >= 1000), given.first_seed
    weights = json.loads(given.weights.read_text()) if given.weights else {}
    photos = list(suite(pools, SHAPES, range(first, first + len(pools) * len(SHAPES))))
    if given.slips:
        tunings = [TUNING._replace(**weights.get(field_of(task), {})) for task in photos]
        return tabulate(photos, {"ours": map(with_slips, photos, tunings, [given.slips] * len(photos))})
    others = [unlike(pools["cifar"], kind, first + n) for kind in ("blobs", "digits", "broad") for n in range(8)]
    for tasks in photos, others:
        variants = [ablations(TUNING._replace(**weights.get(field_of(task), {}))) for task in tasks]
        names = list(variants[0])[: None if given.ablate else 1]
        methods = {name: list(map(by_clustering, tasks, [own[name] for own in variants])) for name in names}
        tabulate(
            tasks, methods | ({} if given.ablate else {"release 2": by_release_2(tasks), "Ward": map(by_ward, tasks)})
        )


if __name__ == "__main__":
    main()
