"""Checks of what the estimator is given: rows of features, their labels, and its two settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from ..data.ids import UNLABELLED, Ids
from ..data.sources.vocabulary import says_unsorted
from ..errors import BadValue
from ..inference.naming import novel_names
from .sphere import Rows

FEWEST_ROWS = 4
_LARGEST_LABEL = 2**53  # that a float holds exactly, and that leaves room for the new categories
_NUMBERING = "Number the known classes from 0 up, and give -1 to unlabelled rows."


def _untensored(given: Any) -> Any:
    """NumPy takes no tensor that is on a GPU, needs gradients or holds bfloat16."""
    if not isinstance(given, torch.Tensor):
        return given
    tensor = given.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


@contextmanager
def refusing(remedy: str) -> Iterator[None]:
    """Report the gist of a library's complaint about an array, with `remedy`."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValue(f"{str(error).splitlines()[0].rstrip(':. ')}. {remedy}") from error


def checked_rows(given: Any) -> Rows:
    with refusing("Reshape your data to numbers in the shape (rows, features). For images, use taxoscope.embed."):
        rows: Rows = check_array(_untensored(given), dtype=[np.float64, np.float32], ensure_all_finite=False)
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise BadValue(
            f"X has NaN or infinity in {len(bad):,} of its rows, first in row {bad[0]}. Drop those rows, or fill them."
        )
    return rows


def require_variety(rows: Rows) -> None:
    if len(rows) < FEWEST_ROWS:
        raise BadValue(f"X has too few rows to find categories in (n_samples={len(rows)}). Give {FEWEST_ROWS} or more.")
    if (rows == rows[0]).all():
        raise BadValue("Every row of X is the same, so nothing tells categories apart. Check how X was made.")


def _is_missing(label: object) -> bool:
    """A table of names has None, NaN or pandas's NA where NumPy's has -1, and an array of text has "-1"."""
    return label is None or str(label) in ("-1", "-1.0", "", "<NA>", "nan") or says_unsorted(str(label))


def checked_labels(given: Any, rows: int) -> tuple[Ids, np.ndarray]:
    """Return each row's place among the known classes or -1, and those classes: sorted integers, or names."""
    if given is None:
        return np.full(rows, UNLABELLED), np.empty(0, np.int64)
    with refusing("y must be one label for each row of X."):
        labels = np.array(given, object) if isinstance(given, list | tuple) else np.asarray(_untensored(given))
        named = labels.dtype.kind in "OUT" and any(isinstance(label, str) for label in labels.flat)
        labels = np.array(labels.tolist()) if labels.dtype == object and not named else labels
    if labels.shape != (rows,):
        raise BadValue(f"y has the shape {labels.shape}, and X has {rows:,} rows. Give one label for each row.")
    if named:
        missing = np.array([_is_missing(label) for label in labels])
        if wrong := [label for label in labels[~missing] if not isinstance(label, str)]:
            raise BadValue(f"y holds both names and {wrong[0]!r}. Give every class a name, and -1 to unlabelled rows.")
        known = np.array(sorted({str(label) for label in labels[~missing]}), object)
    else:
        odd = labels
        if labels.dtype.kind in "iuf":
            odd = labels[~((labels == labels.round()) & (labels >= UNLABELLED) & (labels < np.float64(_LARGEST_LABEL)))]
        if len(odd):
            allowed = "labels must be integers from -1 to 2**53, or names"
            raise BadValue(f"y holds {odd[:1].tolist()[0]!r}, and {allowed}. {_NUMBERING}")
        labels = labels.astype(np.int64)
        known = np.unique(labels[~(missing := labels == UNLABELLED)])
    places = np.full(rows, UNLABELLED)
    places[~missing] = known.searchsorted(labels[~missing].astype(known.dtype))
    return places, known


def new_labels(known: np.ndarray, count: int) -> np.ndarray:
    """Return the labels of new categories: names after names, and otherwise the numbers after the largest."""
    if known.dtype == object:
        return np.array(novel_names(count, set(known)), object)
    return np.asarray(known.max(initial=-1) + 1 + np.arange(count))


def checked_count(classes: object, known: int, unlabelled: int) -> int | None:
    """None if it is to be estimated."""
    if isinstance(classes, str) and classes == "auto":
        return None
    if not isinstance(classes, Integral) or isinstance(classes, bool):
        raise BadValue(f'classes={classes!r} is not allowed. Give the number of categories, known and new, or "auto".')
    if int(classes) < (least := max(1, known)):
        raise BadValue(f"classes={classes} is too few for {known} known classes. Set it to at least {least}.")
    if int(classes) > (most := known + unlabelled):
        raise BadValue(f"classes={classes} is more than the unlabelled rows can fill. Set it to at most {most}.")
    return int(classes)


def check_seed(random_state: object) -> None:
    """Nothing in the clustering is random, so the seed is only checked, as scikit-learn's estimators check theirs."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return
    if not isinstance(random_state, Integral) or not 0 <= int(random_state) < 2**63:
        raise BadValue(f"random_state={random_state!r} is not allowed. Give an integer from 0 to 2**63, or None.")
