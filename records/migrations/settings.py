"""The settings of runs that began before a key existed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...methods.outside import is_import_path


def _stored_whole_backbone(folder: Path) -> bool:
    """Say whether a run has stored weights, and none of them is a last block that was cut off its backbone."""
    names: list[str] = []
    for file in [folder / "model.safetensors", *folder.glob("checkpoints/step-*/*.safetensors")]:
        with suppress(OSError, SafetensorError), safe_open(file, "np") as tensors:
            names += tensors.keys()
    return bool(names) and not any("last.block." in name for name in names)


def _with_train_blocks(settings: Mapping[str, Any], record: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """Before `model.train_blocks`, the method and the kind of network decided what learned.

    An outside method trained the whole network. So did TIDA, unless it was a pretrained plain ViT. The other built-in
    methods trained the last block of any plain ViT, even one with random weights.
    """
    if "train_blocks" in settings["model"]:
        return settings
    method, architecture = dict(settings["method"]), record["model"].get("architecture", {})
    name, pretrained, blocks = str(method.get("name")), architecture.get("pretrained"), dict[str, Any]()
    if name == "tida":
        whole = not method.pop("last_block_only", True) or (pretrained and _stored_whole_backbone(folder))
    else:
        whole = is_import_path(name)
    if pretrained and whole:
        blocks = {"train_blocks": "all"}
    elif not pretrained and name in ("gcd", "self_training") and architecture.get("name") != "small_cnn":
        blocks = {} if _stored_whole_backbone(folder) else {"train_blocks": 1}
    return {**settings, "model": settings["model"] | blocks, "method": method}


def upgraded_settings(settings: Mapping[str, Any], record: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Give a key that did not exist when a run began the value that the run behaved by."""
    settings = _with_train_blocks(settings, record, folder)
    if record["format"] >= 3:
        return dict(settings)
    model, method = {"zero_init_last": True} | settings["model"], settings["method"]
    if record["model"].get("architecture", {}).get("pretrained"):
        del model["zero_init_last"]  # It has no effect on pretrained weights.
    if method.get("name") == "tida":
        method = {"pool_passes": True} | method
    return {**settings, "model": model, "method": method}
