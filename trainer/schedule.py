"""The learning rate as a function of the step."""

import math

from .config import TrainSettings


def learning_rate(step: int, train: TrainSettings) -> float:
    """Linear from `min_lr` at step 0 to `lr`, then a cosine that is back at `min_lr` on the last step."""
    warm = math.ceil(round(train.warmup * train.steps, 6))
    if step < warm:
        height = step / warm
    else:
        height = (1 + math.cos(math.pi * (step - warm) / max(1, train.steps - 1 - warm))) / 2
    return train.min_lr + (train.lr - train.min_lr) * height
