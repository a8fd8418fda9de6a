"""From `split.known_classes` to the numbers of those classes in the shards."""

import re

from ..console import warn
from ..errors import TaxoscopeError, some
from .lists import LISTS
from .settings import KNOWN_LISTS
from .sources.tables import read_table, respell, tidy


def _bare(name: str) -> str:
    """Copies of a data set drop CUB's `001.`, pad Herbarium's numbers, and respell `F/A-18` for a folder's name."""
    return re.sub(r"^\d+\.(?=\D)|^0+(?=\d)|[\W_]", "", name.casefold())


def _listed(classes: list[str], title: str) -> list[int]:
    """By name. A whole data set under other names, such as the numbers in a WebDataset, goes by position."""
    rows = [row for _, row in read_table(LISTS / f"known_{title}.csv", ("index", "class"))]
    wanted, present = {_bare(name): name for _, name in rows}, list(map(_bare, classes))
    if known := [number for number, name in enumerate(present) if name in wanted]:
        if absent := [name for bare, name in wanted.items() if bare not in present]:
            warn(f"the data has {len(known)} of the {len(rows)} known classes of {title}. It lacks {some(absent, 3)}.")
        return known
    if len(classes) != KNOWN_LISTS[title]:
        raise TaxoscopeError(
            f"split.known_classes={title} lists {some(list(wanted.values()), 3)}, and the data has none of them. "
            f"Set split.known_classes to a number, such as {-(-len(classes) // 2)}, or to names."
        )
    warn(f"no class has a name from {title}, so they are taken by position. That is right only in the list's order.")
    return [int(index) for index, _ in rows]


def known_numbers(classes: list[str], wanted: int | str | tuple[str, ...]) -> list[int]:
    if wanted == "every_other":
        return list(range(0, len(classes), 2))
    if isinstance(wanted, str):
        return _listed(classes, wanted)
    if isinstance(wanted, int):
        if wanted > len(classes):
            raise TaxoscopeError(f"split.known_classes is {wanted}, but the data has {len(classes)} classes. Lower it.")
        return list(range(wanted))
    numbers = {name: number for number, name in enumerate(classes)}
    spelled = respell(map(tidy, wanted), classes)
    names = [spelled.get(tidy(name), tidy(name)) for name in wanted]
    if missing := [name for name in names if name not in numbers]:
        raise TaxoscopeError(f"split.known_classes names {some(missing)}. Choose from {some(classes, 10)}.")
    return sorted({numbers[name] for name in names})
