"""`taxoscope.CategoryDiscovery`: `discover`'s survey as a scikit-learn estimator, for features from any model."""

import warnings
import zlib
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..data.ids import UNLABELLED, Ids
from ..methods.survey.categories import answer, survey
from ..methods.survey.confidence import Verdict
from ..methods.survey.sampling import MOST_UNLABELLED, sample
from ..methods.survey.sphere import Rows, Sphere
from .arrays import checked_count, checked_labels, checked_rows, checked_seed, new_labels, refusing, require_variety

_CHUNK = 8192  # rows that are answered at a time


class CategoryDiscovery(BaseEstimator):  # type: ignore[misc]
    """Sort partly labelled rows of features into the known classes and new categories.

    `classes` is the number of categories, known and new, or "auto" to estimate it. `fit` sets:

    - `labels_`: each row's category. Known classes keep their numbers, and new ones follow the largest. With
      names, the new ones are `novel-001` and so on.
    - `confidence_`: the chance that the row belongs with most of that category, which is 1 for a labelled row.
    - `unfamiliar_`: whether the row fits no category, so that its label is only the best guess.
    - `n_categories_`: the number of categories, known and new.
    - `n_categories_range_`: the least and the most that there are likely to be.
    - `hidden_label_accuracy_`: the percentage of the given labels that come back when hidden, or None if too few.
    - `classes_`: their numbers, in the order of the columns of `predict_proba`.
    """

    def __init__(self, classes: int | Literal["auto"] = "auto", random_state: int | None = 0) -> None:
        self.classes = classes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """`X` has the shape (rows, features). `y` has an integer or a name for each row, or -1 if it is unlabelled."""
        rows = checked_rows(X)
        require_variety(rows)
        given, known = checked_labels(y, len(rows))
        labelled, unlabelled = np.flatnonzero(given != UNLABELLED), np.flatnonzero(given == UNLABELLED)
        told = checked_count(self.classes, len(known), min(len(unlabelled), MOST_UNLABELLED))
        seed = checked_seed(self.random_state)
        with refusing("Rename the columns of X."):
            validate_data(self, X, skip_check_array=True)
        if len(known) < 2 and not told:
            problem = "One labelled class cannot show" if len(known) else "No row is labelled, so nothing shows"
            remedy = "Label a few rows of each of two or more classes."
            warnings.warn(f"{problem} how far apart classes are, so the count is rough. {remedy}", stacklevel=2)

        ids = sample(labelled, unlabelled, given, np.array([zlib.crc32(row.astype(float).tobytes()) for row in rows]))
        self._sphere, names = Sphere(rows[ids], given[ids], seed), tuple(map(str, known))
        found = survey(self._sphere(rows[ids]), torch.from_numpy(given[ids]), names, None, told, seed)
        self._head, self._memory = found.head, found.memory

        # The new categories go from the largest down. One that wins no row stays only to make up a given count.
        logits, unfamiliar = self._verdict(rows)
        sizes = logits.argmax(dim=1)[unlabelled].bincount(minlength=logits.shape[1])[len(known) :]
        new = sizes.argsort(descending=True, stable=True)[: None if told else int(sizes.count_nonzero())]
        self._columns = [*range(len(known)), *(len(known) + new).tolist()]
        self.n_categories_ = len(self._columns)
        self.classes_: Ids = np.append(known, new_labels(known, len(new)))
        probabilities = self._probabilities(logits)
        self.labels_: Ids = self.classes_[np.where(given == UNLABELLED, probabilities.argmax(axis=1), given)]
        self.confidence_ = np.where(given == UNLABELLED, probabilities.max(axis=1), 1.0)
        self.unfamiliar_: NDArray[np.bool_] = unfamiliar.numpy() & (given == UNLABELLED)
        self.hidden_label_accuracy_ = found.hidden_label_accuracy
        low, high = found.estimate["range"]
        self.n_categories_range_ = (low, high) if told else (min(low, self.n_categories_), high)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Ids:
        """`fit`, and return `labels_`."""
        return self.fit(X, y).labels_

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """(rows, categories). `classes_` names the columns."""
        return self._probabilities(self._verdict(self._checked(X)).logits)

    def predict(self, X: Any) -> Ids:
        """Each row's likeliest category among those that `fit` found."""
        choices: Ids = self.predict_proba(X).argmax(axis=1)
        return self.classes_[choices]

    def unfamiliar(self, X: Any) -> NDArray[np.bool_]:
        """For each row, whether it fits none of the categories."""
        return self._verdict(self._checked(X)).unfamiliar.numpy()

    def _checked(self, X: Any) -> Rows:
        check_is_fitted(self, "labels_")
        rows = checked_rows(X)
        with refusing("Give X the same columns as in fit, in the same order."):
            validate_data(self, X, reset=False, skip_check_array=True)
        return rows

    def _verdict(self, rows: Rows) -> Verdict:
        chunks = (self._sphere(rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK))
        return answer(self._head, self._memory, chunks)

    def _probabilities(self, logits: Tensor) -> NDArray[np.float64]:
        return logits[:, self._columns].double().softmax(dim=1).numpy()
