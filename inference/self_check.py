"""What people are told of a clustering's `hidden_label_accuracy`."""

from collections.abc import Mapping
from typing import Any

KEY = "hidden_label_accuracy"
RELIABLE = 80  # percent


def estimate_results(estimate: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of `results.json` that come from a run's clustering, if it had one."""
    if not estimate:
        return {}
    return {"estimate": estimate} | ({KEY: estimate[KEY]} if KEY in estimate else {})


def verdict(results: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a `text` for the command, the report and the page, and whether the result is `unreliable`."""
    if (accuracy := results.get(KEY)) is None:
        return None
    text = f"Self-check: {int(accuracy)}% of your labels come back when they are hidden."
    if unreliable := accuracy < RELIABLE:
        text += (
            " So this result is unreliable. Correct the doubtful labels, label more photos of each class, crop the "
            "photos to their subject, or set model.backbone to a network that was trained on photos like yours."
        )
    return {"text": text, "unreliable": unreliable}
