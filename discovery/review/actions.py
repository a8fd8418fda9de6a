"""The event that each action of the page makes. Only a photo that the person chose gets a label."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from ...data.ids import Ids
from ...data.sources.tables import tidy
from ...data.taxonomy import MAX_DEPTH, loosely
from ...errors import TaxoscopeError
from ...inference.mixed import halves, unit
from ...inference.rows import CONFIDENT
from ..annotations.events import Event
from ..annotations.names import category_name, checked
from ..annotations.replay import Assignments

_ELSEWHERE = "has been changed in another tab or in a table, so nothing was done. Look again, and repeat it."


class Change(NamedTuple):
    event: Event
    category: str = ""  # that it made or filled
    said: str = ""  # to the person, if that is not the event's text


def _photos(images: Sequence[int]) -> str:
    return f"{len(images):,} photo{'s' * (len(images) != 1)}"


def require_unchanged(current: Assignments, seen: Assignments, images: Sequence[int], names: Sequence[str]) -> None:
    """Refuse an action on photos or categories that are no longer as the page showed them."""

    def photo(answers: Assignments, image: int) -> object:
        return answers.names[answers.category[image]], answers.labelled[image], answers.rejected.get(image)

    def category(answers: Assignments, name: str) -> object:
        own = answers.became == answers.numbers.get(name, -1)
        return own.tolist(), name in answers.tree.index and answers.parent(name)

    if current is not seen:
        if any(photo(current, image) != photo(seen, image) for image in images):
            raise TaxoscopeError(f"One of these photos {_ELSEWHERE}")
        for name in names:
            if name in seen.tree.index and category(current, name) != category(seen, name):
                raise TaxoscopeError(f"{name!r} {_ELSEWHERE}")


def require_unmerged(current: Assignments, seen: Assignments, old: str, typed: str) -> None:
    """Refuse a merge that the page showed as a naming, or of categories that have changed since."""

    def members(answers: Assignments, name: str) -> object:
        asked = [names for names in answers.said.asked if name in names]
        return np.flatnonzero(answers.category == answers.numbers.get(name, -1)).tolist(), asked

    if current is not seen and loosely(tidy(typed)) != loosely(old):
        for name in (into, old) if (into := category_name(current, typed)) in current.numbers else ():
            if members(current, name) != members(seen, name):
                raise TaxoscopeError(f"{name!r} {_ELSEWHERE}")


def undo(current: Assignments, entry: int) -> Change:
    if current.said.done[-1:] != [entry]:
        raise TaxoscopeError(f"The last action {_ELSEWHERE}")
    return Change(Event(undo=[entry]), said=f"Undone: {current.said.events[entry - 1].text}")


def redo(current: Assignments, entry: int) -> Change:
    if current.said.undone[-1:] != [entry]:
        raise TaxoscopeError(f"The last action {_ELSEWHERE}")
    return Change(Event(redo=entry), said=f"Redone: {current.said.events[entry - 1].text}")


def _name_for(current: Assignments, typed: str | None) -> str:
    """None asks for a new category that has no name yet."""
    if typed is not None:
        return category_name(current, typed)
    used = {*current.tree.names, *current.said.used_names}
    return next(name for number in count(1) if (name := f"new-{number}") not in used)


def number_of(current: Assignments, name: str) -> int:
    if name not in current.numbers or not current.sizes[current.numbers[name]]:
        raise TaxoscopeError(f"There is no category {name!r} any more. It may have been changed in another tab.")
    return current.numbers[name]


def _label(event: Event, current: Assignments, images: Iterable[int], name: str) -> None:
    photos = current.whereabouts(images)
    event.labels |= dict.fromkeys(photos, current.said.id_for(name))
    event.photos |= photos


def _reject(event: Event, current: Assignments, image: int, name: str) -> None:
    event.photos |= (photo := current.whereabouts([image]))
    for content in photo:
        event.rejections[content] = [*current.said.rejections.get(content, ()), current.said.id_for(name)]
        event.labels |= {content: ""} if current.labelled[image] else {}


def move(current: Assignments, images: Sequence[int], to: str | None, odd: Sequence[int] = ()) -> Change:
    """The `odd` photos were shown with them, and are of another kind."""
    name = _name_for(current, to)
    event = Event(text=f"Put {_photos(images)} in {name}" + f", and kept {len(odd)} out" * bool(odd))
    for image in odd:
        if not current.labelled[image]:
            _reject(event, current, image, name)
    _label(event, current, images, name)
    return Change(event, name)


def confirm(current: Assignments, images: Sequence[int]) -> Change:
    """A label that is confirmed is not doubted again."""
    again = current.whereabouts(image for image in images if current.labelled[image])
    event, chosen = Event(text=f"Confirmed {_photos(images)}", asked=sorted(again)), np.array(images)
    for category in np.unique(current.category[chosen]).tolist():
        _label(event, current, chosen[current.category[chosen] == category].tolist(), current.names[category])
    return Change(event)


def reject(current: Assignments, images: Sequence[int]) -> Change:
    """Each goes to its next likeliest category, and never comes back to this one."""
    event = Event(text=f"Rejected {_photos(images)}")
    for image in images:
        if not {number for number, _ in current.alternatives(image)} - {current.category[image]}:
            raise TaxoscopeError("There is no other category for them. Move them to a new one.")
        _reject(event, current, image, current.names[current.category[image]])
    return Change(event)


def rename(current: Assignments, old: str, typed: str) -> Change:
    """To the name of another category, it merges the two."""
    number_of(current, old)
    name = checked(typed) if loosely(tidy(typed)) == loosely(old) else _name_for(current, typed)
    if name == old:
        raise TaxoscopeError(f"{old!r} has that name already.")
    names, merged = {current.said.id_for(old): name}, name in current.numbers
    names |= {current.said.id_for(name): name} if merged else {}
    merged = merged and bool(current.sizes[current.numbers[name]])
    return Change(Event(text=f"Merged {old} into {name}" if merged else f"Named {old} {name}", names=names), name)


def accept(current: Assignments, old: str, name: str) -> Change:
    """Give a new category one of its suggested names, and that name's place in the tree."""
    parents = {own.name: own.parent for own in current.suggestions.get(number_of(current, old), ())}
    if name not in parents:
        raise TaxoscopeError(f"{old!r} {_ELSEWHERE}")
    change = rename(current, old, name)
    if change.category not in current.tree.index and parents[name] != current.parent(old):
        change.event.moves = place(current, old, parents[name]).event.moves
    return change


def two_parts(current: Assignments, name: str) -> tuple[Ids, Ids]:
    """Return the photos that would stay and those that would leave, each with the most typical first.

    A photo that may well be in neither part is left out.
    """
    features = current.round.features
    members = np.flatnonzero((current.category == number_of(current, name)) & current.round.clustered)
    leaves = halves(features[members]) > 0 if len(members) > 1 else np.zeros(len(members), bool)
    labelled = current.labelled[members]
    leaves = ~leaves if (leaves & labelled).sum() > (~leaves & labelled).sum() else leaves
    parts = []
    for part in (members[~leaves], members[leaves & ~labelled]):
        typical = part[(features[part] @ -unit(features[part].sum(axis=0))).argsort(kind="stable")]
        parts.append(typical[current.confidence[typical] >= CONFIDENT])
    if not all(map(len, parts)):
        raise TaxoscopeError(f"No second part shows in {name}. Select the photos that should leave it, and move them.")
    return parts[0], parts[1]


def split(current: Assignments, old: str, leaving: Sequence[int], staying: Sequence[int], to: str | None) -> Change:
    """The photos that the person has seen of both parts become labels, and the next round sorts the rest."""
    category = number_of(current, old)
    if (name := _name_for(current, to)) == old:
        raise TaxoscopeError("Give the second part another name.")
    event = Event(text=f"Split {name} from {old}", splits=[current.said.id_for(old)])
    for images, label in ((staying, old), (leaving, name)):
        _label(
            event, current, (n for n in images if not current.labelled[n] and current.category[n] == category), label
        )
    return Change(event, name)


def keep_apart(current: Assignments, names: Sequence[str]) -> Change:
    asked = sorted(current.names[number_of(current, name)] for name in names)
    return Change(Event(text=f"Kept {' and '.join(names)} apart", asked=asked))


def place(current: Assignments, node: str, typed: str) -> Change:
    """Move a category or a group under another group. A new group is made where the node was."""
    tree = current.tree
    if not tree.index.get(node):
        raise TaxoscopeError(f"{node!r} is not in the tree any more. It may have been changed in another tab.")
    parent = typed if typed in tree.index else checked(typed)
    if parent not in tree.index:
        parent = next((name for name in tree.names if name.casefold() == parent.casefold()), parent)
    if parent in current.numbers:
        raise TaxoscopeError(f"{parent!r} is a category. Choose a group, or merge the two categories.")
    if parent not in tree.index and parent in current.said.used_names:
        raise TaxoscopeError(f"{parent!r} has been the name of a category. Choose another name for the group.")
    if parent in tree.index and tree.index[node] in tree.paths[tree.index[parent]]:
        raise TaxoscopeError(f"{node!r} cannot go under itself.")
    if 2 * tree.depths[-1] >= MAX_DEPTH:
        raise TaxoscopeError("The tree is too deep to change here. Edit taxonomy.csv, and pass it as --taxonomy.")
    moves = {current.said.id_for(node) if node in current.numbers else node: parent}
    moves |= {} if parent in tree.index else {parent: current.parent(node)}
    return Change(Event(text=f"Moved {node} under {parent}", moves=moves))
