"""`taxoscope.CategoryDiscovery`: `discover`'s clustering as a scikit-learn estimator, for features from any model."""

import warnings
import zlib
from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ..data.ids import UNLABELLED, Ids
from ..inference.devices import best_device
from ..methods.clustering.model import Prediction, predictions
from ..methods.clustering.pipeline import cluster
from .arrays import check_seed, checked_count, checked_labels, checked_rows, new_labels, refusing, require_variety
from .sphere import Sphere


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
        n_clusters = checked_count(self.classes, len(known), int((given == UNLABELLED).sum()))
        check_seed(self.random_state)
        with refusing("Rename the columns of X."):
            validate_data(self, X, skip_check_array=True)
        if len(known) < 2 and not n_clusters:
            problem = "One labelled class cannot show" if len(known) else "No row is labelled, so nothing shows"
            remedy = "Label a few rows of each of two or more classes."
            warnings.warn(f"{problem} how far apart classes are, so the count is rough. {remedy}", stacklevel=2)

        # Rows go in the order of their content, so that their places do not matter.
        order = np.lexsort((given, np.array([zlib.crc32(row.astype(float).tobytes()) for row in rows])))
        self._sphere, places = Sphere(rows[order], given[order]), torch.from_numpy(order.argsort())
        features = self._sphere(rows)[order].to(best_device(quiet=True))
        found = cluster(features, torch.from_numpy(given[order]), n_clusters)
        self._head, self._memory, chosen = found.head, found.memory, found.ranked[places, 0]

        # The new categories go from the largest down. One that wins no row stays only to make up a given count.
        sizes = chosen.bincount(minlength=len(found.head.prototypes))[len(known) :]
        new = sizes.argsort(descending=True, stable=True)[: None if n_clusters else int(sizes.count_nonzero())]
        self._columns = [*range(len(known)), *(len(known) + new).tolist()]
        self.n_categories_ = len(self._columns)
        self.classes_: Ids = np.append(known, new_labels(known, len(new)))
        columns = np.zeros(len(found.head.prototypes), int)
        columns[self._columns] = range(self.n_categories_)
        self.labels_: Ids = self.classes_[columns[chosen.numpy()]]
        self.confidence_: NDArray[np.float64] = found.chances[places, 0].double().numpy()
        self.unfamiliar_: NDArray[np.bool_] = found.unfamiliar[places].numpy()
        self.hidden_label_accuracy_ = found.hidden_label_accuracy
        low, high = found.estimate["range"]
        self.n_categories_range_ = (low, high) if n_clusters else (min(low, self.n_categories_), high)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> Ids:
        """`fit`, and return `labels_`."""
        return self.fit(X, y).labels_

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """(rows, categories). `classes_` names the columns."""
        parts = [found.logits[:, self._columns].double().softmax(dim=1) for found in self._predictions(X)]
        return torch.cat(parts).numpy()

    def predict(self, X: Any) -> Ids:
        """Each row's likeliest category among those that `fit` found."""
        columns = torch.cat([found.logits[:, self._columns].argmax(dim=1) for found in self._predictions(X)])
        categories: Ids = self.classes_[columns.numpy()]
        return categories

    def unfamiliar(self, X: Any) -> NDArray[np.bool_]:
        """For each row, whether it fits none of the categories."""
        return torch.cat([found.unfamiliar for found in self._predictions(X)]).numpy()

    def _predictions(self, X: Any) -> Iterator[Prediction]:
        check_is_fitted(self, "labels_")
        rows = checked_rows(X)
        with refusing("Give X the same columns as in fit, in the same order."):
            validate_data(self, X, reset=False, skip_check_array=True)
        return predictions(self._head, self._memory, self._sphere(rows))
