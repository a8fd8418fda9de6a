"""`discover`'s survey, not told K, beside baselines on the same features. Nothing was tuned on seeds below 1,000.

python -m benchmarks.discovery CALTECH_SHARDS CIFAR100_SHARDS CUB_SHARDS [FIRST_SEED]

Pack CUB with its tree. `benchmarks.discover_photos` runs the command itself, with junk, copies and a later batch.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

from taxoscope.evaluation.scores import score
from taxoscope.methods.survey.categories import Survey, answer, survey
from taxoscope.methods.survey.metric import sums_by

from .tasks import Pool, Task, open_pools, suite, unlike

Figures = dict[str, tuple[float, float | None]]  # ours, and the baseline's
BASELINES = {
    "All": "k-means told K",
    "Novel": "k-means told K",
    "new classes found": "Ward told K",
    "rare classes found": "Ward told K",
    "no new category, %": "",
    "range holds K, %": "the estimate alone",
    "range's width, % of K": "",
    "confidence AUROC": "the nearest neighbours' votes",
    "right at 90% or more, %": "any confidence",
    "right at 90%, new categories, %": "any confidence",
    "photos at 90% or more, %": "",
    "unseen called unfamiliar, %": "distance to the nearest centre",
    "familiar called unfamiliar, %": "distance to the nearest centre",
    "under a true ancestor, %": "the nearest known class's parent",
    "CPB of those places": "the nearest known class's parent",
    "after corrections, %": "nearest labelled neighbour",
    "right turned wrong, %": "a fresh survey",
}


def confusion(truth: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    counts = np.zeros((truth.max() + 1, chosen.max() + 1), np.int64)
    np.add.at(counts, (truth, chosen), 1)
    return counts


def surveyed(task: Task, before: np.ndarray | None = None) -> Survey:
    known = tuple(task.classes[: task.known])
    tree = task.pool.tree.keeping(known) if task.pool and task.pool.tree and before is None else None
    earlier = None if before is None else torch.from_numpy(before)
    return survey(task.features, torch.from_numpy(task.labels), known, tree, None, 0, earlier)


def meanings(task: Task, chosen: np.ndarray) -> np.ndarray:
    """Each category's class: the one that it is named after, or else that of most of its photos."""
    main = confusion(task.truth, chosen).argmax(axis=0)
    main[: task.known] = np.arange(task.known)
    return main


def belongs(task: Task, chosen: np.ndarray) -> np.ndarray:
    """For each unlabelled photo, whether it is of its category's class."""
    return (meanings(task, chosen)[chosen] == task.truth)[task.labels < 0]


def found_classes(task: Task, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each novel class: does one category hold over half of it and is over half made of it? And is it rare?"""
    counts = confusion(task.truth[task.labels < 0], chosen[task.labels < 0])
    found = ((2 * counts > counts.sum(axis=1, keepdims=True)) & (2 * counts > counts.sum(axis=0))).any(axis=1)
    return found[task.known :], counts.sum(axis=1)[task.known :] < 10


def _categories(task: Task, found: Survey) -> Figures:
    count, hidden, ours = len(task.classes), task.labels < 0, found.targets.argmax(dim=1).numpy()
    means = KMeans(count, n_init=10, random_state=0).fit_predict(task.features.numpy())
    ward = fcluster(linkage(task.features.numpy(), "ward"), count, "maxclust") - 1
    scores = [score(confusion(task.truth[hidden], chosen[hidden]), 0, "gcd")["all"] for chosen in (ours, means)]
    (low, high), best = found.estimate["range"], found.estimate["classes"]
    figures: Figures = {
        "All": tuple(scores),
        "range holds K, %": (100 * (low <= count <= high), 100 * (best == count)),
        "range's width, % of K": (100 * (high - low) / count, None),
    }
    if task.known == count:
        return figures | {"no new category, %": (100 * (best == count), None)}
    padded = [np.pad(confusion(task.truth[hidden], chosen[hidden]), ((0, 0), (0, count))) for chosen in (ours, means)]
    (mine, rare), (theirs, _) = found_classes(task, ours), found_classes(task, ward)
    return figures | {
        "Novel": tuple(score(counts, task.known, "gcd")["novel"] for counts in padded),
        "new classes found": (mine.sum(), theirs.sum()),
        "new classes": (len(mine), None),
        "rare classes found": (mine[rare].sum(), theirs[rare].sum()),
        "rare classes": (rare.sum(), None),
    }


def _confidence(task: Task, found: Survey) -> Figures:
    chosen, hidden = found.targets.argmax(dim=1).numpy(), task.labels < 0
    right, confidence = belongs(task, chosen), found.targets.amax(dim=1).numpy()[hidden]
    neighbours = (task.features @ task.features.T).fill_diagonal_(-1).topk(10).indices.numpy()
    votes, sure, new = (
        (chosen[neighbours] == chosen[:, None]).mean(axis=1)[hidden],
        confidence >= 0.9,
        chosen[hidden] >= task.known,
    )
    figures: Figures = {"photos at 90% or more, %": (100 * sure.mean(), None)}
    if 5 <= (~right).sum() < len(right):
        figures["confidence AUROC"] = roc_auc_score(right, confidence), roc_auc_score(right, votes)
    if sure.any():
        figures["right at 90% or more, %"] = 100 * right[sure].mean(), 100 * right.mean()
    if (sure & new).any():
        figures["right at 90%, new categories, %"] = 100 * right[sure & new].mean(), 100 * right[new].mean()
    return figures


def later_batch(task: Task) -> dict[str, np.ndarray]:
    """Other rows of the pool: of classes that the task lacks, and of its own in their proportions."""
    numbers = np.array([task.pool.shards.manifest.classes.index(name) for name in task.classes])
    spare = np.setdiff1d(np.arange(len(task.pool.ids)), task.rows)
    truth, sizes = task.pool.truth[spare], np.bincount(task.truth)
    familiar = [spare[truth == number][: round(size / 4)] for number, size in zip(numbers, sizes, strict=True)]
    return {"unseen": spare[~np.isin(truth, numbers)][:500], "familiar": np.concatenate(familiar)}


def _familiarity(task: Task, found: Survey) -> Figures:
    pool, chosen, batches = task.pool, found.targets.argmax(dim=1), later_batch(task)
    centres = F.normalize(sums_by(chosen, task.features, int(chosen.max()) + 1))
    limit = (task.features @ centres.T).amax(dim=1).quantile(0.025)
    return {
        f"{name} called unfamiliar, %": (
            100 * float(answer(found.head, found.memory, [pool.features[rows]]).unfamiliar.float().mean()),
            100 * float(((pool.features[rows] @ centres.T).amax(dim=1) < limit).float().mean()),
        )
        for name, rows in batches.items()
        if len(rows) >= 30
    }


def _placement(task: Task, found: Survey) -> Figures:
    """CPB is the share of the task's classes that a place rules out, if it is right, and otherwise 0."""
    whole, chosen = task.pool.tree, found.targets.argmax(dim=1)
    names, main = whole.keeping(task.classes[: task.known]).names, meanings(task, chosen.numpy())
    above = [{whole.names[node] for node in whole.paths[whole.index[name]]} for name in task.classes]
    centres = F.normalize(sums_by(chosen, task.features, len(main)))
    nearest = (centres[task.known :] @ centres[: task.known].T).argmax(dim=1).tolist()
    copied = [whole.names[whole.parents[whole.index[task.classes[known]]]] for known in nearest]
    true, benefit = [], []
    for places in [names[node] for node in found.parents][: len(nearest)], copied:
        right = np.array([place in above[label] for place, label in zip(places, main[task.known :], strict=True)])
        true.append(100 * right.mean())
        benefit.append(100 * fmean(right * [fmean(place not in own for own in above) for place in places]))
    return {"under a true ancestor, %": tuple(true), "CPB of those places": tuple(benefit)}


def corrected(task: Task, chosen: np.ndarray, share: float) -> tuple[Task, np.ndarray]:
    """A user names each new category by three right photos, and corrects `share` of the errors."""
    random, main, labels = np.random.default_rng(0), meanings(task, chosen), task.labels.copy()
    right = main[chosen] == task.truth
    edited = [random.permutation(np.flatnonzero(right & (chosen == new)))[:3] for new in range(task.known, len(main))]
    wrong = random.permutation(np.flatnonzero(~right & (labels < 0)))
    for rows in [*edited, wrong[: round(share * len(wrong))]]:
        labels[rows] = task.truth[rows]
    order = np.argsort(~np.isin(np.arange(len(task.classes)), labels), kind="stable")
    numbers, known = np.append(order.argsort(), -1), len(np.unique(labels[labels >= 0]))
    classes, before = [task.classes[number] for number in order], np.where(chosen < task.known, chosen, chosen + known)
    return task._replace(classes=classes, known=known, truth=numbers[task.truth], labels=numbers[labels]), before


def _corrections(task: Task, found: Survey) -> Figures:
    """Scored by name, on the photos that began without a label."""
    chosen, hidden = found.targets.argmax(dim=1).numpy(), task.labels < 0
    after, before = corrected(task, chosen, share=(0.25, 0.5, 1)[int(task.name.rpartition("-")[2]) // 4 % 3])
    was, labelled = belongs(task, chosen), after.labels >= 0
    steady, fresh = (
        surveyed(after._replace(pool=None), earlier).targets.argmax(dim=1).numpy() for earlier in (before, None)
    )
    nearest = after.labels[labelled][(task.features @ task.features[labelled].T).argmax(dim=1)]
    right = [(meanings(after, now)[now] == after.truth)[hidden] for now in (steady, fresh)]
    return {
        "after corrections, %": tuple(100 * (now == after.truth)[hidden].mean() for now in (steady, nearest)),
        "right turned wrong, %": tuple(100 * (~now[was]).mean() for now in right),
    }


def attempt(task: Task, corrections: bool) -> Figures:
    found = surveyed(task)
    figures, has_new = (
        _categories(task, found) | _confidence(task, found),
        found.targets.argmax(dim=1).max() >= task.known,
    )
    if task.pool:
        figures |= _familiarity(task, found)
        figures |= _placement(task, found) if task.pool.tree and has_new else {}
    return figures | (_corrections(task, found) if corrections else {})


def tabulate(title: str, tasks: Iterable[Task], corrections: bool = False) -> None:
    """Means over the tasks of each source, and over all. The baseline is in brackets."""
    outcomes = defaultdict(list)
    for task in tasks:
        outcomes[task.name.partition("-")[0]].append(attempt(task, corrections))
    outcomes["together"] = [figures for own in outcomes.values() for figures in own]

    def cell(own: list[Figures], name: str) -> str:
        pairs, digits = [figures[name] for figures in own if name in figures], 3 if "AUROC" in name else 1
        if not pairs:
            return ""
        ours, theirs = zip(*pairs, strict=True)
        whole = (
            f" of {fmean(figures[name[:-6]][0] for figures in own if name in figures):.1f}" if "found" in name else ""
        )
        return f"{fmean(ours):.{digits}f}" + ("" if None in theirs else f" ({fmean(theirs):.{digits}f})") + whole

    print(f"\n{title:32}", *(f"{f'{source}, {len(own)}':20}" for source, own in outcomes.items()), "baseline")
    for name, baseline in BASELINES.items():
        if any(cells := [cell(own, name) for own in outcomes.values()]):
            print(f"{name:32}", *(f"{text:20}" for text in cells), baseline, flush=True)


def main(pools: dict[str, Pool], first: int) -> None:
    three = {source: pools[source] for source in ("caltech", "cifar", "related")}
    usual = list(suite(three, ["even", "tail", "even", "tail", "none"], range(first, first + 45)))
    tabulate("Even, or a tail of 8 to 1", [task for task in usual if "-none-" not in task.name])
    tabulate("The same, on birds", suite({"cub": pools["cub"]}, ["even", "tail"], range(first + 50, first + 62)))
    tabulate(
        "Tails down to 3 photos", suite(pools, ["long", "rare"], range(first + 100, first + 148)), corrections=True
    )
    none = [
        *(task for task in usual if "-none-" in task.name),
        *suite(pools, ["long_none", "none"], range(first + 200, first + 224)),
    ]
    tabulate("No novel class", none)
    sources = ("blobs", "digits", "broad")
    tabulate(
        "Other kinds of data", (unlike(pools["cifar"], source, first + seed) for source in sources for seed in range(8))
    )


if __name__ == "__main__":
    first = int(sys.argv[4]) if sys.argv[4:] else 0
    main(open_pools(*sys.argv[1:4], tuning=first >= 1000), first)
