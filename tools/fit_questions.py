"""Fit the weights of the review page's questions and of "may be mixed", on seeds that no benchmark reports.

python -m tools.fit_questions FIELDS
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.measuring import report
from benchmarks.questions import ANSWERS, SHAPES, is_mixed
from benchmarks.reviewer import by_questions, kinds, next_round, reviewing
from benchmarks.tasks import Task, open_pools, suite
from taxoscope.discovery.annotations.replay import Assignments
from taxoscope.discovery.review import groups, pairs
from taxoscope.inference import mixed

Example = tuple[str, np.ndarray, np.ndarray]  # the model, rows of terms, and the share of each row that came true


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
        rows, seen = found.features, found.clustered
        terms = mixed.terms(rows[seen], found.issued[seen], found.model.confidence[seen], len(found.names))
        examples["mixed"].append((terms[terms[:, 4] > 0], is_mixed(task, found)[terms[:, 4] > 0]))
        later = [current for _, current in reviewing(task, first, by_questions, ANSWERS - 1)]
        for current in [first, *later[3::9]]:
            for model, *example in _examples(task, current):
                examples[model].append(example)
    weights = {model: _fitted(own) for model, own in examples.items()}
    return {
        "mixed": dict(zip(mixed.WEIGHTS, weights["mixed"], strict=True)),
        "groups": dict(zip(groups.WEIGHTS, zip(weights["right"], weights["odd"], strict=True), strict=True)),
        "pairs": dict(zip(pairs.WEIGHTS, weights["same"], strict=True)),
    }


if __name__ == "__main__":
    pools = open_pools(sys.argv[1], tuning=True)
    report(fit(list(suite({name: pools[name] for name in ("cub", "cifar")}, SHAPES, range(1000, 1024)))))
