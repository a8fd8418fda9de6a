"""Names of files and folders, from text that may hold anything."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ...data.sources.tables import tidy

LONGEST = 255  # bytes in a name


def safe(text: str) -> str:
    """One visible part of a path."""
    return re.sub(r"^\.|[/\\\x00-\x1f\x7f\ud800-\udfff]", "_", tidy(text)) or "_"


def _fit(stem: str, ending: str) -> str:
    return stem.encode()[: LONGEST - len(ending.encode())].decode(errors="ignore").rstrip() + ending


def distinct(wishes: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """From a stem and a suffix to a name that fits, and is no other's in any letter case.

    A key that is its own wish has the first claim.
    """
    names, taken, tries = {}, set(), Counter[str]()
    for key in sorted(wishes, key=lambda key: (key != "".join(wishes[key]), key)):
        stem, suffix = wishes[key]
        name = first = _fit(stem, suffix)
        while name.casefold() in taken:
            tries[first] += 1
            name = _fit(stem, f"-{tries[first] + 1}{suffix}")
        taken.add(name.casefold())
        names[key] = name
    return names


def file_names(paths: Sequence[str]) -> dict[str, str]:
    """Each photo's own name or, where several have it, its whole path in one word."""
    own = {path: safe(posixpath.basename(path)) for path in paths}
    uses = Counter(name.casefold() for name in own.values())
    wishes = {path: name if uses[name.casefold()] == 1 else safe(path) for path, name in own.items()}
    return distinct({path: posixpath.splitext(name) for path, name in wishes.items()})
