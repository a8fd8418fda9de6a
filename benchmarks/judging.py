"""How good a task's categories and confidences are. Only unlabelled rows count."""

import numpy as np
from sklearn.metrics import roc_auc_score

from taxoscope.evaluation.scores import score

from .tasks import Task

Figures = dict[str, float]


def confusion(truth: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    counts = np.zeros((truth.max() + 1, chosen.max() + 1), np.int64)
    np.add.at(counts, (truth, chosen), 1)
    return counts


def meanings(task: Task, chosen: np.ndarray) -> np.ndarray:
    """Return each category's class: the one that it is named after, or else that of most of its photos."""
    main = confusion(task.truth, chosen).argmax(axis=0)
    main[: task.known] = np.arange(task.known)
    return main


def belongs(task: Task, chosen: np.ndarray) -> np.ndarray:
    """Return whether each unlabelled photo is of its category's class."""
    return (meanings(task, chosen)[chosen] == task.truth)[task.labels < 0]


def found_classes(task: Task, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each novel class: does one category hold over half of it and is over half made of it? And is it rare?"""
    counts = confusion(task.truth[task.labels < 0], chosen[task.labels < 0])
    found = ((2 * counts > counts.sum(axis=1, keepdims=True)) & (2 * counts > counts.sum(axis=0))).any(axis=1)
    return found[task.known :], counts.sum(axis=1)[task.known :] < 10


def category_figures(task: Task, chosen: np.ndarray) -> Figures:
    count, hidden = len(task.classes), task.labels < 0
    if task.known == count:
        return {"no new category where none is, %": 100 * (chosen.max() < count)}
    scores = score(np.pad(confusion(task.truth[hidden], chosen[hidden]), (0, count)), task.known, "gcd")
    found, rare = found_classes(task, chosen)
    figures = {"All": scores["all"], "Novel": scores["novel"]}
    return figures | {"new classes found": found.sum(), "rare classes found": found[rare].sum()}


def confidence_figures(task: Task, chosen: np.ndarray, confidence: np.ndarray) -> Figures:
    right, confidence = belongs(task, chosen), confidence[task.labels < 0]
    figures = {"photos at 0.9 or more, %": 100 * (sure := confidence >= 0.9).mean()}
    figures |= {"right, of those, %": 100 * right[sure].mean()} if sure.any() else {}
    if 5 <= (~right).sum() < len(right):
        figures["confidence AUROC, %"] = 100 * roc_auc_score(right, confidence)
    return figures
