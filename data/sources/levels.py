"""Finding the range of a set's deep images, before any of them is converted."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ...console import progress, say
from ...processes import cores
from .depth import Levels, Range, joined, levels_for
from .images import HEAD, image_extent, may_be_deep
from .source import Item, Source

_CHUNK = 256  # images


def _extent(item: Item) -> Levels:
    with suppress(OSError):  # Packing reports it.
        if not item.path.casefold().endswith((".jpg", ".jpeg")) and may_be_deep(item._replace(size=HEAD).read()):
            return image_extent(item.read())
    return {}


def find_levels(source: Source, images: Sequence[int], kept: Levels) -> dict[str, Range]:
    """Return the `kept` levels and, for a kind that they lack, those of these `images`.

    Tars and Parquet files have been measured while they were listed.
    """
    whole, unmeasured = dict(source.extent), () if source.containers else images
    with ThreadPoolExecutor(cores()) as threads, progress("Looking for deep images", len(unmeasured)) as show:
        for start in range(0, len(unmeasured), _CHUNK):
            items = list(map(source.item, unmeasured[start : start + _CHUNK]))
            whole = joined([whole, *threads.map(_extent, items)])
            show(start + len(items), "")
    found = {kind: level for kind, level in levels_for(whole).items() if kind not in kept}
    for kind, (low, high) in found.items():
        say(f"In images of deep {kind} values, {low:g} is taken as black and {high:g} as white.")
    return {**kept, **found}
