"""What 50 answers to the review page's questions are worth, beside 50 random labels. The answers are simulated.

python -m benchmarks.questions CIFAR100_SHARDS CUB_SHARDS [fit]

The simulated person is always right, calls a group one kind only if all of it is, and updates after every ten answers.
`fit` fits the weights of the questions and of `mixing`, on other seeds and other CIFAR images.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.discovery.review import actions, questions
from taxoscope.discovery.review.round import Evidence, Round
from taxoscope.discovery.review.sorting import Sorting
from taxoscope.evaluation.scores import matched
from taxoscope.methods.survey import mixing
from taxoscope.methods.survey.calibration import fit_logistic
from taxoscope.methods.survey.categories import survey

from .discovery import confusion
from .measuring import report
from .tasks import Task, open_pool, suite

ANSWERS, SHAPES = 50, ["even", "long", "tail", "rare"]


def next_round(task: Task, last: Sorting | None = None) -> Sorting:
    """As `discover` would make it, from the task's labels and the corrections since."""
    own = [task.classes[label] if label >= 0 else "" for label in task.labels]
    given = np.where(last.labelled, np.array(last.names)[last.category], "") if last else np.array(own)
    known, labelled = sorted({*given.tolist()} - {""}), given != ""
    numbers = {name: number for number, name in enumerate(known)}
    earlier = last and np.array([numbers.get(name, len(known) + n) for n, name in enumerate(last.round.names)])
    labels = torch.tensor([numbers.get(name, -1) for name in given.tolist()])
    found = survey(
        task.features, labels, tuple(known), None, None, 0, last and torch.from_numpy(earlier[last.round.category])
    )
    number, count, chances = last.round.number + 1 if last else 1, len(own), found.targets.numpy()
    names = [*known, *(f"novel-{number}-{n}" for n in range(chances.shape[1] - len(known)))]
    rows, paths, everyone = (
        np.zeros((count, found.memory.rows.shape[1]), np.float32),
        list(map(str, range(count))),
        np.ones(count, bool),
    )
    rows[found.counted] = found.memory.rows
    about = (
        number,
        names,
        len(known),
        Taxonomy([("root", name) for name in names]),
        paths,
        [""] * count,
        own,
        labelled,
        everyone,
    )
    answers = chances.argmax(axis=1), chances.max(axis=1), ~everyone, [""] * count, np.full(count, -1)
    return Sorting(Round(*about, *answers, lambda: Evidence(rows, chances, {}, [])), last.edits if last else {}, {})


def errors(task: Task, sorting: Sorting) -> int:
    """Among the photos that began without a label, when each class has one category."""
    counts = confusion(task.truth[task.labels < 0], sorting.category[task.labels < 0])
    return int(counts.sum() - matched(counts).sum())


def kinds(task: Task, sorting: Sorting) -> np.ndarray:
    """What a person takes each category for: the class of most of its labels, or else of most of its photos."""
    counts = np.zeros((len(sorting.names), len(task.classes)))
    np.add.at(counts, (sorting.category, task.truth), 1 + 1000 * sorting.labelled)
    return np.where(sorting.sizes > 0, counts.argmax(axis=1), -1)


def _named(task: Task, sorting: Sorting, photos: list[int]) -> actions.Change:
    """Into the largest category of their kind, or a new one."""
    alike = np.flatnonzero(kinds(task, sorting) == task.truth[photos[0]])
    return actions.move(sorting, photos, sorting.names[alike[sorting.sizes[alike].argmax()]] if len(alike) else None)


def _answer(task: Task, sorting: Sorting, question: questions.Question) -> actions.Change:
    if question.kind == "same":
        names, (first, second) = (
            [sorting.names[n] for n in question.categories],
            kinds(task, sorting)[question.categories],
        )
        return actions.rename(sorting, *names) if first == second else actions.keep_apart(sorting, names)
    if len(set(task.truth[question.photos])) == 1:
        return _named(task, sorting, question.photos)
    return actions.Change("", asked=questions.subject_of(sorting, question.photos, question.categories))


def reviewed(task: Task, sorting: Sorting, at_random: bool) -> Sorting:
    asked, drawn = [], np.random.default_rng(0).permutation(np.flatnonzero(task.labels < 0)).tolist()
    for answered in range(1, ANSWERS + 1):
        if at_random:
            change = _named(task, sorting, [drawn.pop()])
        else:
            change = _answer(task, sorting, questions.next_questions(sorting, asked)[0])
        sorting, asked = Sorting(sorting.round, sorting.edits | change.edits, {}), [*asked, change.asked]
        sorting = sorting if answered % questions.QUEUE else next_round(task, sorting)
    return sorting


def _is_mixed(task: Task, round: Round) -> np.ndarray:
    counts = np.sort(np.pad(confusion(round.category, task.truth), ((0, len(round.names)), (0, 0))), axis=1)[
        : len(round.names)
    ]
    return 5 * counts[:, -2] >= counts.sum(axis=1).clip(1)


def _fitted(names: Iterable[str], examples: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    terms, outcomes = (torch.from_numpy(np.concatenate(part)) for part in zip(*examples, strict=True))
    weights = fit_logistic(terms.float(), outcomes, torch.zeros(terms.shape[1]), 0.1)
    return {name: round(weight, 2) for name, weight in zip(names, weights.tolist(), strict=True)}


def fit(tasks: list[Task]) -> dict[str, dict[str, float]]:
    sortings, examples = [next_round(task) for task in tasks], defaultdict(list)
    for task, sorting in zip(tasks, sortings, strict=True):
        found = sorting.round
        rows, seen = found.evidence.rows, found.surveyed
        terms = mixing.terms(rows[seen], found.category[seen], found.confidence[seen], len(found.names))
        examples["mixing"].append((terms[terms[:, 4] > 0], _is_mixed(task, found)[terms[:, 4] > 0]))
    mixing.WEIGHTS |= _fitted(mixing.WEIGHTS, examples["mixing"])  # the questions depend on it
    for task, sorting in zip(tasks, sortings, strict=True):
        meant = kinds(task, sorting)
        for ids, terms in questions.groups(sorting):
            truth = task.truth[ids]
            pure = (truth == truth[:, :1]).all(axis=1)
            examples["one kind"] += [(terms, pure)] * (ids.shape[1] > 1)
            examples["misplaced"].append((terms[pure], (truth[:, 0] != meant[sorting.category[ids[:, 0]]])[pure]))
        examples["same"] += [(terms[None], [meant[a] == meant[b]]) for (a, b), terms in questions.pairs(sorting)]
    return {
        "WEIGHTS": mixing.WEIGHTS,
        "ONE_KIND": _fitted(questions.ONE_KIND, examples["one kind"]),
        "MISPLACED": _fitted(questions.MISPLACED, examples["misplaced"]),
        "SAME": _fitted(questions.SAME, examples["same"]),
    }


def measure(source: str, tasks: Iterable[Task]) -> None:
    left, mixed = [], []
    for task in tasks:
        first = next_round(task)
        left.append(
            [errors(task, first), *(errors(task, reviewed(task, first, at_random)) for at_random in (False, True))]
        )
        mixed += zip(_is_mixed(task, first.round), first.round.mixed, strict=True)
        report({"task": task.name, "errors": left[-1][0], "after_answers": left[-1][1], "after_random": left[-1][2]})
    (truth, chances), removed = (
        map(np.array, zip(*mixed, strict=True)),
        [fmean(100 - 100 * row[n] / row[0] for row in left) for n in (1, 2)],
    )
    flagged = {
        "mixed_flagged": 100 * (chances >= mixing.MIXED)[truth].mean(),
        "pure_flagged": 100 * (chances >= mixing.MIXED)[~truth].mean(),
    }
    report(
        {
            "photos": source,
            "removed_by_answers": removed[0],
            "by_random_labels": removed[1],
            "mixed_auroc": roc_auc_score(truth, chances),
            **flagged,
        }
    )


def main(cifar: str, cub: str, fitting: str = "") -> None:
    pools = {"cub": open_pool(cub, 224), "cifar": open_pool(cifar, 126, "train" if fitting else "test", 10_000)}
    if fitting:
        return report(fit(list(suite(pools, SHAPES, range(1000, 1040)))))
    for source, pool in pools.items():
        measure(source, suite({source: pool}, SHAPES, range(400, 404)))


if __name__ == "__main__":
    main(*sys.argv[1:])
