"""Telling the user which classes were found, so that a misread folder or table shows at once."""

import re
import shlex
from collections.abc import Collection
from difflib import SequenceMatcher

import numpy as np

from ...console import say, warn
from ...errors import TaxoscopeError, some
from .source import Source
from .vocabulary import may_mean_unlabelled

LISTED = 40
RARE = 2  # images of a class that may be a slip of the keyboard


def _is_slip(name: str, other: str) -> bool:
    """Numbered classes, such as `novel-001` and `novel-002`, are alike on purpose."""
    first, second = (re.sub(r"[\W_]", "", word.casefold()) for word in (name, other))
    if min(len(first), len(second)) < 3 or len(set(first) ^ set(second)) > 4:
        return False
    if re.sub(r"\D", "", first) != re.sub(r"\D", "", second):
        return False
    blocks = SequenceMatcher(None, first, second).get_matching_blocks()
    return max(len(first), len(second)) - sum(block.size for block in blocks) <= 1 + len(first) // 12


def _warn_of_slips(counts: dict[str, int], earlier: Collection[str]) -> None:
    usual = sorted(counts, key=lambda name: -counts[name])
    doubted = [name for name in usual if counts[name] <= RARE or (earlier and name not in earlier)]
    for name in doubted[-LISTED:]:
        others = (other for other in usual if other != name and (counts[other] > counts[name] or other in earlier))
        if meant := next((other for other in others if _is_slip(name, other)), None):
            warn(f"the label {name!r} is a class of its own, but is close to {meant!r}. If it is mistyped, correct it.")


def announce_classes(source: Source, earlier: Collection[str] = ()) -> None:
    """Refuse a layout that leaves the classes in doubt. `earlier` are those that the user has already seen."""
    if source.layout_doubt:
        raise TaxoscopeError(source.layout_doubt)
    unlabelled, *counts = np.bincount(source.labels + 1, minlength=len(source.names) + 1).tolist()
    found = sorted((name, counts[number]) for name, number in source.names.items() if counts[number])
    shown = ", ".join(f"{name} ({count:,})" for name, count in found[:LISTED]) or "none"
    more = f" and {len(found) - LISTED:,} more" if len(found) > LISTED else ""
    taken = f", with those named {some(sorted(source.unlabelled_as))}" if source.unlabelled_as else ""
    say(f"Classes: {shown}{more}. Unlabelled images: {unlabelled:,}{taken}.")
    if kept := sorted(name for name in source.unlabelled_as if not re.match("(?i)\\W*_*un(label|sort)", name)):
        say(f"To make one of those a class, give {shlex.join(['--keep-class', kept[0]])}.")
    if doubtful := [name for name, _ in found if may_mean_unlabelled(name) and not source.keeps(name)]:
        warn(f"{some(doubtful)} is taken as a class. If it means that there is no label, rename it to unlabelled.")
    _warn_of_slips(dict(found), earlier)
