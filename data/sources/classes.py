"""Which classes are packed, under what names, and in what order."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ...console import say, warn
from ...errors import TaxoscopeError, some
from ..ids import UNLABELLED
from ..lists import LISTS
from .source import Source
from .tables import has_columns, read_lines, read_table, respell, tidy

LEFT_OUT = -2  # the label of an image whose class is not wanted


def read_list(path: Path) -> list[tuple[str, str]]:
    """Ids, where there are any, and names: one name a line, or a table with a `class` column and perhaps an `id`."""
    if has_columns(path, "id", "class"):
        rows = [(number, name) for _, (number, name) in read_table(path, ("id", "class")) if name]
    elif has_columns(path, "class"):
        rows = [("", name) for _, (name,) in read_table(path, ("class",))]
    else:
        rows = [("", name) for line in read_lines(path) if (name := tidy(line.rstrip(",;\t \n")).strip('"'))]
    if not rows:
        raise TaxoscopeError(f"{path} names no class. Write one name a line.")
    return rows


def _imagenet_ids() -> list[str]:
    return (LISTS / "imagenet1k.txt").read_text().split()


def _as_wordnet_ids(order: Sequence[str], wanted: list[str]) -> dict[str, str]:
    """Return the id of each of ImageNet-1k's classes, if the data names them in English and the list by id."""
    ids = _imagenet_ids()
    if len(order) != len(ids) or not order[0].casefold().startswith("tench") or not set(wanted) <= set(ids):
        return {}
    say("Taking the classes as ImageNet-1k's, in the order of their WordNet ids.")
    return dict(zip(order, ids, strict=True))


def _name_numbers(labels: Collection[str], rows: list[tuple[str, str]], path: Path) -> dict[str, str]:
    """Name numbered labels by id, by position in the list, or as ImageNet-1k numbers its WordNet ids.

    One line too many or too few would shift every name, so positions must fit.
    """
    numbers, names = {label: int(label) for label in labels}, [name for _, name in rows]
    if all(number.isdecimal() for number, _ in rows):
        by_number = {int(number): name for number, name in rows}
    else:
        first, last = min(numbers.values()), max(numbers.values())
        imagenet = _imagenet_ids()
        if first <= 1 and len(set(names)) == len(names) == last - first + 1:
            by_number = dict(enumerate(names, first))
        elif (wanted := set(names)) <= set(imagenet) and last < len(imagenet):
            say("Taking the labels as the numbers of ImageNet-1k's classes, in the order of their WordNet ids.")
            by_number = {number: name for number, name in enumerate(imagenet) if name in wanted}
            if missing := [f"{by_number[n]} ({n})" for n in sorted(by_number.keys() - set(numbers.values()))]:
                raise TaxoscopeError(
                    f"{path} names classes of ImageNet-1k that have no images: {some(missing)}. Give all of its tars "
                    "or, if the labels are numbered in another way, a table with the columns id and class."
                )
        else:
            raise TaxoscopeError(
                f"The labels are numbers from {first} to {last}, and {path} has {len(names)} lines, with "
                f"{len(set(names))} different names: {some(names)}. Write one name for each number, in order, "
                "or a table with the columns id and class."
            )
    named = {label: by_number[number] for label, number in sorted(numbers.items()) if number in by_number}
    say(f"Naming the labels: {some([f'{label} is {name}' for label, name in named.items()])}.")
    return named


def choose_classes(source: Source, listed: Path | None) -> list[str]:
    """The class names in order, to which the labels are renumbered. A list selects them, or names numbers."""
    present = set(np.unique(source.labels).tolist())
    found = {name: name for name, number in source.names.items() if number in present}
    numbered = all(label.isdecimal() for label in found)
    if listed is None:
        names = [*source.order, *sorted(found, key=lambda name: (int(name) if numbered else 0, name))]
    else:
        rows = read_list(listed)
        names = [name for _, name in rows]
        if found and numbered and found.keys().isdisjoint(names) and not all(name.isdecimal() for name in names):
            found = _name_numbers(found, rows, listed)
        else:
            found = _as_wordnet_ids(source.order, names) or found
            spelled = respell(names, offered := set(found.values()))
            names = [spelled.get(name, name) for name in names]
            if missing := [name for name in names if name not in offered]:
                raise TaxoscopeError(
                    f"{listed} names classes that have no images: {some(missing)}. Remove or correct them, "
                    "or put the header `class` under any title."
                )
    names = list(dict.fromkeys(names))
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = [numbers.get(found.get(label, ""), LEFT_OUT) for label in source.names]
    source.labels[:] = np.array([*renumbered, UNLABELLED], np.int32)[source.labels]
    if left_out := int((source.labels == LEFT_OUT).sum()):
        say(f"Leaving out {left_out:,} images, whose classes are not in {listed}.")
    first = {name.casefold(): name for name in reversed(names)}
    if twins := [f"{first[name.casefold()]} and {name}" for name in names if first[name.casefold()] != name]:
        warn(f"some labels differ only in letter case, and are taken as different classes: {some(twins)}.")
    return names
