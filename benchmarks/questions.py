"""What 50 answers to the review page's questions are worth, beside 50 labels. The answers are simulated.

python -m benchmarks.questions CIFAR100_SHARDS CUB_SHARDS [fit]

`fit` fits the weights of the questions and of `mixing`, on other seeds and other CIFAR images.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from taxoscope.discovery.annotations.replay import Assignments
from taxoscope.discovery.annotations.round import Round
from taxoscope.discovery.review import groups, pairs
from taxoscope.evaluation.scores import matched
from taxoscope.methods.survey import mixing

from .discovery import confusion
from .measuring import report
from .reviewer import at_random, by_questions, kinds, least_sure_first, next_round, reviewing
from .tasks import Task, open_pool, suite

ANSWERS, SHAPES = 50, ["even", "long", "tail", "rare"]
OTHERS = {
    "by_answers_without_taps": partial(by_questions, most_odd=0),
    "by_least_sure_labels": least_sure_first,
    "by_random_labels": at_random,
}
Example = tuple[str, np.ndarray, np.ndarray]  # the model, rows of terms, and the share of each row that came true


def errors(task: Task, current: Assignments) -> int:
    """Among the photos that began without a label, when each class has one category."""
    counts = confusion(task.truth[task.labels < 0], current.category[task.labels < 0])
    return int(counts.sum() - matched(counts).sum())


def _is_mixed(task: Task, round: Round) -> np.ndarray:
    counts = np.zeros((len(round.names), len(task.classes)), int)
    np.add.at(counts, (round.issued, task.truth), 1)
    return 5 * np.sort(counts, axis=1)[:, -2] >= counts.sum(axis=1).clip(1)


def _examples(task: Task, current: Assignments) -> Iterator[Example]:
    """What `by_questions` would answer to every question."""
    meant = kinds(task, current)
    for category, photos, terms in groups.groups(current):
        truth, chances = task.truth[photos], current.chances(photos.ravel())
        chances[:, category] = -1
        kind = np.array([np.bincount(row).argmax() for row in truth])[:, None]
        odd, next_right = truth != kind, meant[chances.argmax(axis=1)].reshape(truth.shape) == truth
        answered = odd.mean(axis=1) <= 0.5
        yield "right", terms, answered * np.where(kind == meant[category], odd & next_right, ~odd).mean(axis=1)
        if photos.shape[1] > 1:
            yield "odd", terms, answered * odd.mean(axis=1)
    for (first, second), terms, _ in pairs.pairs(current):
        yield "same", terms[None], np.array([meant[first] == meant[second]])


def _fitted(examples: list[tuple[np.ndarray, np.ndarray]]) -> list[float]:
    terms, shares = (np.concatenate(part).astype(float) for part in zip(*examples, strict=True))
    model = LogisticRegression(C=10, fit_intercept=False, solver="newton-cholesky")
    model.fit(np.vstack([terms, terms]), np.repeat([1, 0], len(terms)), np.append(shares, 1 - shares))
    return model.coef_[0].round(2).tolist()


def fit(tasks: list[Task]) -> dict[str, object]:
    """The questions' examples are from reviews by the present weights, so a second fit differs a little."""
    examples = defaultdict(list)
    for task in tasks:
        found = (first := next_round(task)).round
        rows, seen = found.features, found.surveyed
        terms = mixing.terms(rows[seen], found.issued[seen], found.model.confidence[seen], len(found.names))
        examples["mixing"].append((terms[terms[:, 4] > 0], _is_mixed(task, found)[terms[:, 4] > 0]))
        later = [current for _, current in reviewing(task, first, by_questions, ANSWERS - 1)]
        for current in [first, *later[3::9]]:
            for model, *example in _examples(task, current):
                examples[model].append(example)
    weights = {model: _fitted(own) for model, own in examples.items()}
    return {
        "mixing": dict(zip(mixing.WEIGHTS, weights["mixing"], strict=True)),
        "groups": dict(zip(groups.WEIGHTS, zip(weights["right"], weights["odd"], strict=True), strict=True)),
        "pairs": dict(zip(pairs.WEIGHTS, weights["same"], strict=True)),
    }


def _removed(task: Task, first: Assignments) -> dict[str, float]:
    """Percent of the errors, and what the answers took."""

    def removed(current: Assignments) -> float:
        return 100 - 100 * errors(task, current) / errors(task, first)

    answers, states = zip(*reviewing(task, first, by_questions, ANSWERS), strict=True)
    presses = np.cumsum([answer.presses for answer in answers])
    return {
        "errors": errors(task, first),
        "unlabelled": int((task.labels < 0).sum()),
        "presses": int(presses[-1]),
        "shown": sum(answer.shown for answer in answers),
        "by_answers": removed(states[-1]),
        "by_50_presses": removed(next_round(task, states[(presses <= ANSWERS).sum() - 1])),
        **{name: removed([*reviewing(task, first, policy, ANSWERS)][-1][1]) for name, policy in OTHERS.items()},
    }


def measure(source: str, tasks: Iterable[Task]) -> None:
    rows, mixed = [], []
    for task in tasks:
        first = next_round(task)
        rows.append(_removed(task, first))
        mixed += zip(_is_mixed(task, first.round), first.round.mixed, strict=True)
        report({"task": task.name, **rows[-1]})
    truth, chances = map(np.array, zip(*mixed, strict=True))
    report(
        {
            "photos": source,
            **{name: fmean(row[name] for row in rows) for name in rows[0]},
            "mixed_auroc": roc_auc_score(truth, chances),
            "mixed_flagged": 100 * (chances >= mixing.MIXED)[truth].mean(),
            "pure_flagged": 100 * (chances >= mixing.MIXED)[~truth].mean(),
        }
    )


def main(cifar: str, cub: str, fitting: str = "") -> None:
    pools = {"cub": open_pool(cub, 224), "cifar": open_pool(cifar, 126, "train" if fitting else "test", 10_000)}
    if fitting:
        return report(fit(list(suite(pools, SHAPES, range(1000, 1040)))))
    for source, pool in pools.items():
        measure(source, suite({source: pool}, SHAPES, range(400, 408)))


if __name__ == "__main__":
    main(*sys.argv[1:])
