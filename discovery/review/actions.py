"""What each action of the page changes. Nothing here touches the disk."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from ...data.ids import Ids
from ...data.sources.tables import tidy
from ...data.sources.vocabulary import means_unlabelled
from ...data.taxonomy import MAX_DEPTH, loosely
from ...errors import TaxoscopeError
from ...methods.survey.mixing import halves
from ..edits import ANCHORS, Edit
from .round import Key
from .sorting import Sorting

LONGEST_NAME = 200


@dataclass
class Change:
    text: str  # for the page, and for its Undo button
    edits: dict[Key, Edit] = field(default_factory=dict)
    moves: dict[str, str] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)  # photos or categories that should not be asked about again
    category: str = ""  # that it made or filled


def _photos(images: Sequence[int]) -> str:
    return f"{len(images):,} photo{'s' * (len(images) != 1)}"


def _checked(name: str) -> str:
    if not (name := tidy(name)) or len(name) > LONGEST_NAME or not name.isprintable():
        raise TaxoscopeError(f"A name needs 1 to {LONGEST_NAME} characters, on one line.")
    if means_unlabelled(name):
        raise TaxoscopeError(f"{name!r} stands for no label. Choose another name.")
    return name


def _category_name(sorting: Sorting, typed: str | None) -> str:
    """None asks for a new category that has no name yet."""
    if typed is None:
        return next(name for number in count(1) if (name := f"new-{number}") not in sorting.tree.index)
    if (name := sorting.spelled(typed)) in sorting.numbers:
        return name
    tree, given = sorting.tree, sorting.round.tree
    name = sorting.spelled(_checked(typed))
    name = next((node for node in (*sorting.names, *tree.names, *given.names) if loosely(node) == loosely(name)), name)
    if name in given.index and name not in tree.index:
        raise TaxoscopeError(f"In the tree, {name!r} lies under another category. Choose another name.")
    if name in tree.index and name not in tree.leaves:
        raise TaxoscopeError(f"{name!r} is a group in the tree. Choose another name for a category.")
    return name


def number_of(sorting: Sorting, name: str) -> int:
    if name not in sorting.numbers or not sorting.sizes[sorting.numbers[name]]:
        raise TaxoscopeError(f"There is no category {name!r} any more. It may have been changed in another tab.")
    return sorting.numbers[name]


def _edit(sorting: Sorting, image: int, label: str, parent: str = "", rejected: Iterable[str] = ()) -> dict[Key, Edit]:
    round, names = sorting.round, sorted({*rejected})
    listed = json.dumps(names, ensure_ascii=False) if names else ""
    return {round.key(image): Edit(round.paths[image], label, parent, round.own[image], round.contents[image], listed)}


def _labelling(sorting: Sorting, images: Iterable[int], name: str, beside: str) -> dict[Key, Edit]:
    """A name that is not in the tree goes `beside` that category."""
    parent = sorting.parent(name if name in sorting.tree.index else beside)
    return {key: edit for image in images for key, edit in _edit(sorting, int(image), name, parent).items()}


def _anchors(sorting: Sorting, category: int) -> Ids:
    """The photos that stand for a category: its labelled ones or, if it has none, its surest."""
    members = np.flatnonzero(sorting.category == category)
    if sorting.labels[category]:
        labelled: Ids = members[sorting.labelled[members]]
        return labelled
    doubted = ~sorting.round.sound[members] | np.isin(members, list(sorting.rejected))
    surest: Ids = members[np.lexsort((-sorting.confidence[members], doubted))][: max(1, int((~doubted).sum()))]
    return surest[: min(ANCHORS, max(1, int((sorting.confidence[surest] >= 0.5).sum()), len(surest) // 2 + 1))]


def _holding(sorting: Sorting, name: str) -> dict[Key, Edit]:
    """A photo that is moved into a new category is seldom typical of it, so the surest become labels too."""
    if name not in sorting.numbers or not sorting.is_unnamed(category := sorting.numbers[name]):
        return {}
    return _labelling(sorting, _anchors(sorting, category), name, name)


def _rejecting(sorting: Sorting, image: int, name: str) -> dict[Key, Edit]:
    return _edit(sorting, image, "", rejected=[*sorting.rejected.get(image, ()), name])


def move(sorting: Sorting, images: Sequence[int], to: str | None, odd: Sequence[int] = ()) -> Change:
    """The `odd` photos were shown with them, and are of another kind."""
    name, beside = _category_name(sorting, to), sorting.names[sorting.category[images[0]]]
    edits = _holding(sorting, name)
    for image in odd:
        edits |= {} if sorting.labelled[image] else _rejecting(sorting, image, name)
    text = f"Put {_photos(images)} in {name}" + f", and kept {len(odd)} out" * bool(odd)
    return Change(text, edits | _labelling(sorting, images, name, beside), category=name)


def confirm(sorting: Sorting, images: Sequence[int]) -> Change:
    again = sorted(sorting.round.key(image)[0] for image in images if sorting.labelled[image])
    change, chosen = Change(f"Confirmed {_photos(images)}", asked=again), np.array(images)
    for category in np.unique(sorting.category[chosen]).tolist():
        change.edits |= move(
            sorting, chosen[sorting.category[chosen] == category].tolist(), sorting.names[category]
        ).edits
    return change


def reject(sorting: Sorting, images: Sequence[int]) -> Change:
    """Each goes to its next likeliest category, and never comes back to this one."""
    if np.count_nonzero(sorting.sizes) < 2:
        raise TaxoscopeError("There is no other category for them. Move them to a new one.")
    change = Change(f"Rejected {_photos(images)}")
    for image in images:
        change.edits |= _rejecting(sorting, image, sorting.names[sorting.category[image]])
    return change


def rename(sorting: Sorting, old: str, typed: str) -> Change:
    """To the name of another category, it merges the two."""
    category, name = number_of(sorting, old), _category_name(sorting, typed)
    if name == old != tidy(typed):
        raise TaxoscopeError("Names that differ only in letter case or spacing are the same name.")
    merged = name != old and name in sorting.numbers and sorting.sizes[sorting.numbers[name]]
    edits = _holding(sorting, name) | _labelling(sorting, _anchors(sorting, category), name, old)
    for image, names in sorting.rejected.items():
        if old in names and sorting.round.key(image) not in edits:
            edits |= _edit(sorting, image, "", rejected=[*names, name])
    moves = {name: sorting.moves[old]} if old in sorting.moves and name not in sorting.tree.index else {}
    return Change(f"Merged {old} into {name}" if merged else f"Named {old} {name}", edits, moves, category=name)


def two_parts(sorting: Sorting, name: str) -> tuple[Ids, Ids]:
    """The photos that would stay and those that would leave, each with the clearest first."""
    members = np.flatnonzero((sorting.category == number_of(sorting, name)) & sorting.round.surveyed)
    lean = halves(sorting.round.evidence.rows[members]) if len(members) > 1 else np.zeros(len(members))
    lean = -lean if (lean[sorting.labelled[members]] > 0).sum() > (lean[sorting.labelled[members]] < 0).sum() else lean
    order = lean.argsort()
    staying, leaving = members[order][lean[order] <= 0], members[order][lean[order] > 0][::-1]
    if not len(leaving := leaving[~sorting.labelled[leaving]]) or not len(staying):
        raise TaxoscopeError(f"No second part shows in {name}. Select the photos that should leave it, and move them.")
    return staying, leaving


def split(sorting: Sorting, old: str, leaving: Sequence[int], staying: Sequence[int], to: str | None) -> Change:
    """The photos that the user has seen of both parts become labels, and the next round sorts the rest."""
    if (name := _category_name(sorting, to)) == sorting.names[number_of(sorting, old)]:
        raise TaxoscopeError("Give the second part another name.")
    edits = _labelling(sorting, staying, old, old) | _holding(sorting, name) | _labelling(sorting, leaving, name, old)
    return Change(f"Split {name} from {old}", edits, category=name)


def keep_apart(sorting: Sorting, names: Sequence[str]) -> Change:
    """It says nothing of any one photo, so it makes no label."""
    asked = sorted(sorting.names[number_of(sorting, name)] for name in names)
    return Change(f"Kept {' and '.join(names)} apart", asked=asked)


def place(sorting: Sorting, node: str, typed: str) -> Change:
    """Move a category or a group under another group. A new group is made where the node was."""
    tree = sorting.tree
    if not tree.index.get(node):
        raise TaxoscopeError(f"{node!r} is not in the tree any more. It may have been changed in another tab.")
    parent = typed if typed in tree.index else _checked(typed)
    parent = next(
        (name for name in (parent, *tree.names) if name in tree.index and name.casefold() == parent.casefold()), parent
    )
    if sorting.spelled(parent) in sorting.numbers:
        raise TaxoscopeError(f"{parent!r} is a category. Choose a group, or merge the two categories.")
    if parent in tree.index and tree.index[node] in tree.paths[tree.index[parent]]:
        raise TaxoscopeError(f"{node!r} cannot go under itself.")
    if 2 * tree.depths[-1] >= MAX_DEPTH:
        raise TaxoscopeError("The tree is too deep to change here. Edit taxonomy.csv, and pass it as --taxonomy.")
    moves = {node: parent} | ({} if parent in tree.index else {parent: sorting.parent(node)})
    return Change(f"Moved {node} under {parent}", _holding(sorting, node), moves)
