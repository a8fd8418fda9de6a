"""How likely each number of categories is, and the range that holds nine tenths of that."""

import math
from typing import Any

import numpy as np


def estimate_of(
    count: int, curve: dict[int, float], missed: float, deviation: float, least: int, none: float
) -> dict[str, Any]:
    """`curve` gives probabilities by number. They move up by `missed`, and are blurred by a normal `deviation`.

    `none` is the probability that the number is the `least` possible.
    """
    likely = {number: probability for number, probability in curve.items() if probability > 1e-4}
    numbers = np.arange(least, max(least, *likely) + math.ceil(missed + 3 * deviation) + 2)
    offsets = (numbers[:, None] - missed - np.array(list(likely))) / deviation
    probabilities = np.exp(-(offsets**2) / 2) @ np.array(list(likely.values())) + 1e-12
    probabilities *= (1 - none) / probabilities.sum()
    probabilities[0] += none
    low, high = (int(numbers[(probabilities.cumsum() < share).sum()]) for share in (0.05, 0.95))
    return {
        "classes": count,
        "range": [min(low, count), max(high, count)],
        "curve": [[int(number), round(float(p), 6)] for number, p in zip(numbers, probabilities, strict=True)],
    }
