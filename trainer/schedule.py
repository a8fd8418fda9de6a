"""The learning rate as a function of the step."""

import math

from ..console import warn
from ..records.config import TrainSettings

_HIGH_FOR_ADAMW = 0.01


def warn_of_odd_rates(train: TrainSettings) -> None:
    """Both are what comes of changing the optimiser of a recipe and keeping one of its rates."""
    if train.optimizer == "adamw" and train.lr > _HIGH_FOR_ADAMW:
        warn(f"train.lr={train.lr:g} is high for AdamW. Try train.lr=1e-3 train.min_lr=1e-6.")
    if train.min_lr > train.lr:
        warn(
            f"train.min_lr={train.min_lr:g} is above train.lr={train.lr:g}, so the rate stays at train.lr. "
            "Lower train.min_lr."
        )


def learning_rate(step: int, train: TrainSettings) -> float:
    """Linear from `min_lr` at step 0 to `lr`, then a cosine that is back at `min_lr` on the last step."""
    warm = math.ceil(round(train.warmup * train.steps, 6))
    if step < warm:
        height = step / warm
    else:
        height = (1 + math.cos(math.pi * (step - warm) / max(1, train.steps - 1 - warm))) / 2
    floor = min(train.min_lr, train.lr)
    return floor + (train.lr - floor) * height
