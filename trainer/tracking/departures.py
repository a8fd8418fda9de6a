"""Where a run leaves the setting of the published figure that it carries."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...data.lists import LISTS
from ...records.config import Config, Published, may_change
from .. import recipes
from .names import settings_of

_RESIZING = {"split.holdout", "split.per_class", "split.tail", "split.counts", "split.unlabelled"}
_TOLERANCE = 0.01  # of a number of images, since a few may have been unreadable


class Benchmark(NamedTuple):
    """Shards do not say which data set they hold, so it is recognised by its size."""

    classes: int
    train: int | None  # images that the recipe's split trains on
    test: int | None  # images in the makers' test split
    listed: str | None = None  # the packaged list of its classes


BENCHMARKS = {  # by a recipe's name, or else its first part
    "aircraft": Benchmark(100, 6_667, 3_333),
    "aircraft_ssb": Benchmark(100, 6_667, 3_333),
    "awa2_lt": Benchmark(50, 24_622, None),
    "cars": Benchmark(196, 8_144, 8_041),
    "cars_ssb": Benchmark(196, 8_144, 8_041),
    "cifar10": Benchmark(10, 50_000, 10_000),
    "cifar100": Benchmark(100, 50_000, 10_000),
    "cifar100_hier": Benchmark(100, 50_000, 10_000),
    "cifar100_lt": Benchmark(100, 10_847, 10_000),
    "cub": Benchmark(200, 5_994, 5_794),
    "herbarium19": Benchmark(683, 34_225, 2_679),
    "imagenet100": Benchmark(100, None, 5_000, "imagenet100_tida"),
    "imagenet100_simgcd": Benchmark(100, None, 5_000, "imagenet100_gcd"),
    "imagenet1k": Benchmark(1_000, 1_281_167, 50_000),
    "pets": Benchmark(37, 3_680, 3_669),
    "tinyimagenet": Benchmark(200, 100_000, 10_000),
}


def published_recipe(figures: Published) -> Config | None:
    """The packaged recipe that has these figures. A user's recipe that extends it has them under another name."""
    packaged = filter(None, map(recipes.packaged, recipes.names()))
    return next((config for config in packaged if config.published == figures), None)


def _papers_settings(recipe: Config) -> Config:
    """Where a recipe leaves its paper by a setting, its `departures` name the paper's value, as KEY=VALUE."""
    named = re.findall(r"\w+\.\w+=[\w.]*\w", " ".join(recipe.departures.values()))
    return recipes.resolve(recipe.flat(), named) if recipe.published else recipe


def _is_other_data(benchmark: Benchmark, split: Mapping[str, Any], changed: set[str]) -> bool:
    sizes = [] if changed & _RESIZING else [(split["labelled"] + split["unlabelled"], benchmark.train)]
    if split["scored_on"] != "unlabelled training images":
        sizes.append((split["scored"], benchmark.test))
    if benchmark.listed and not set(split["known"]) <= set((LISTS / f"{benchmark.listed}.txt").read_text().split()):
        return True
    return any(size and not math.isclose(found, size, rel_tol=_TOLERANCE) for found, size in sizes)


def departures(config: Config, record: Mapping[str, Any], results: Mapping[str, Any]) -> list[str]:
    """Keys, and the words `data` and `adaptation`. A run with no published figure is held against its recipe."""
    recipe = config.published and published_recipe(config.published)
    benchmark = recipe and (BENCHMARKS.get(recipe.recipe) or BENCHMARKS[recipe.recipe.rpartition("_")[0]])
    if (recipe := recipe or recipes.packaged(config.recipe)) is None:
        return []
    own, expected = settings_of(config, record), _papers_settings(recipe).flat()
    for key, share in (("classes", 1), ("split.known_classes", 0.5)):  # the data settles what the recipe leaves open
        if expected[key] is None and (benchmark or isinstance(own[key], int)):
            expected[key] = math.ceil(benchmark.classes * share) if benchmark else own[key]
    if own["method.name"] != expected["method.name"]:  # their other keys are not comparable
        expected = {key: value for key, value in expected.items() if not re.match(r"method\.(?!name$)", key)}
    changed = [key for key, value in expected.items() if key != "seed" and not may_change(key) and own[key] != value]
    if benchmark and _is_other_data(benchmark, record["split"], set(changed)):
        changed.append("data")
    if benchmark and recipe.published and ("with adaptation" in recipe.published.setting) != ("adaptation" in results):
        changed.append("adaptation")
    return changed
