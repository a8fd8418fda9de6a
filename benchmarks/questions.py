"""What 50 answers to the review page's questions are worth, beside 50 labels. The answers are simulated.

python -m benchmarks.questions FIELDS
"""

import sys
from collections.abc import Iterable
from functools import partial
from statistics import fmean

import numpy as np
from sklearn.metrics import roc_auc_score

from taxoscope.discovery.annotations.replay import Assignments
from taxoscope.discovery.annotations.round import Round
from taxoscope.evaluation.scores import matched
from taxoscope.inference.mixed import MIXED

from .judging import confusion
from .measuring import report
from .reviewer import at_random, by_questions, least_sure_first, next_round, reviewing
from .tasks import Task, open_pools, suite

ANSWERS, SHAPES = 50, ["even", "long", "tail", "rare"]
OTHERS = {
    "by_answers_without_taps": partial(by_questions, most_odd=0),
    "by_least_sure_labels": least_sure_first,
    "by_random_labels": at_random,
}


def errors(task: Task, current: Assignments) -> int:
    """Among the photos that began without a label, when each class has one category."""
    counts = confusion(task.truth[task.labels < 0], current.category[task.labels < 0])
    return int(counts.sum() - matched(counts).sum())


def is_mixed(task: Task, round: Round) -> np.ndarray:
    counts = np.zeros((len(round.names), len(task.classes)), int)
    np.add.at(counts, (round.issued, task.truth), 1)
    return 5 * np.sort(counts, axis=1)[:, -2] >= counts.sum(axis=1).clip(1)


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
        mixed += zip(is_mixed(task, first.round), first.round.mixed, strict=True)
        report({"task": task.name, **rows[-1]})
    truth, chances = map(np.array, zip(*mixed, strict=True))
    report(
        {
            "photos": source,
            **{name: fmean(row[name] for row in rows) for name in rows[0]},
            "mixed_auroc": roc_auc_score(truth, chances),
            "mixed_flagged": 100 * (chances >= MIXED)[truth].mean(),
            "pure_flagged": 100 * (chances >= MIXED)[~truth].mean(),
        }
    )


def main(folder: str) -> None:
    pools = open_pools(folder, tuning=False)
    for source in ("cub", "cifar"):
        measure(source, suite({source: pools[source]}, SHAPES, range(400, 408)))


if __name__ == "__main__":
    main(*sys.argv[1:])
