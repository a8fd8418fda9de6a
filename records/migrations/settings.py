"""The settings of runs that began before a key existed."""

from collections.abc import Mapping
from typing import Any


def upgraded_settings(settings: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Give a key that did not exist when a run began the value that the run behaved by."""
    if record["format"] >= 3:
        return dict(settings)
    model, method = {"zero_init_last": True} | settings["model"], settings["method"]
    if record["model"].get("architecture", {}).get("pretrained"):
        del model["zero_init_last"]  # It has no effect on pretrained weights.
    if method.get("name") == "tida":
        method = {"pool_passes": True} | method
    return {**settings, "model": model, "method": method}
