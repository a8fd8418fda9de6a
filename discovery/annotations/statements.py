"""What still stands of all that a person has said, whichever round it is applied to."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, count
from typing import TypeVar

from ...inference.naming import is_unnamed
from .events import Event

_SUFFIX = "\x1f"  # An id is a category's first name. If that has been an id before, a number follows this character.
T = TypeVar("T")


class Statements:
    def __init__(self, events: Sequence[Event]) -> None:
        self.events = events
        self.done, self.undone = list[int](), list[int]()  # the numbers of the events that Undo and Redo take, in order
        self.rounds: dict[int, tuple[int, frozenset[int]]] = {}  # each one's event, and the events that steered it
        self.same = {key: content for event in events for key, content in event.same.items()}
        self.ids: dict[str, None] = {}  # in the order of their first use
        self.names, self.moves, self.folders = dict[str, str](), dict[str, str](), dict[str, str]()
        self.former: dict[str, tuple[str, int]] = {}  # by a name that was given up: its category, and the round then
        self.labels, self.rejections = dict[str, str](), dict[str, list[str]]()
        self.confirmed, self.asked, self.splits = set[str](), list[list[str]](), dict[str, int]()
        self.photos: dict[str, tuple[str, str]] = {}
        self.refiled: dict[str, int] = {}  # the last event in which a photo's file moved
        self.left: dict[str, int] = {}  # by a path, the last event in which its photo left it
        self.taken = defaultdict[str, dict[str, str]](dict)  # what was typed in each table, by row
        self.revisions: dict[str, int] = {}  # the last event that a table's row of a photo made

        for number, event in enumerate(events, 1):
            self._stack(number, event)
        standing, round = set(self.done), 0
        for number, event in enumerate(events, 1):
            self._note(number, event)
            round = event.round or round
            if number in standing or not event.text:
                self._apply(number, event, round)
            else:
                self.former |= {name: (id, round) for id, name in event.names.items()}

    def _stack(self, number: int, event: Event) -> None:
        if event.text:
            self.done.append(number)
            self.undone.clear()
        elif event.undo:
            self.done = [other for other in self.done if other not in event.undo]
            self.undone = [*self.undone, *event.undo] if event.origin == "page" else []
        elif event.redo:
            self.done.append(self.undone.pop())
        elif event.round:
            steering = frozenset(other for other in self.done if self.events[other - 1].steers_a_round)
            self.rounds[event.round] = number, steering

    def _by_content(self, keyed: dict[str, T]) -> dict[str, T]:
        return {self.same.get(key, key): value for key, value in keyed.items()} if self.same else keyed

    def _note(self, number: int, event: Event) -> None:
        mentioned = *event.categories, *event.folders.values(), *event.names, *event.labels.values()
        self.ids |= dict.fromkeys(filter(None, mentioned))
        self.folders |= event.folders
        self.photos |= self._by_content(event.photos)
        if event.origin == "files":
            self.refiled |= dict.fromkeys(self._by_content(event.photos), number)
            self.left |= dict.fromkeys(event.left, number)
        if event.rows:
            self.taken[event.table] |= event.rows
            self.revisions |= dict.fromkeys(self._by_content(event.photos), number)

    def _apply(self, number: int, event: Event, round: int) -> None:
        renamed = {self.name(id): name for id, name in event.names.items()}
        for id in [id for id in self.ids if self.name(id) in renamed] if renamed else ():
            self.former[self.name(id)] = id, round
            self.names[id] = renamed[self.name(id)]
        self.rejections |= self._by_content(event.rejections)
        for content, label in self._by_content(event.labels).items():
            self.confirmed.discard(content)
            if label is None:
                self.labels.pop(content, None)
                continue
            self.labels[content] = label
            if label and content in self.rejections:
                self.rejections[content] = [id for id in self.rejections[content] if self.name(id) != self.name(label)]
        self.confirmed |= {self.same.get(key, key) for key in event.asked if key in event.labels}
        self.asked += [event.asked] * bool(event.asked)
        self.splits |= dict.fromkeys(event.splits, number)
        for node, parent in event.moves.items():
            self.moves.pop(node, None)  # Of two merged categories' moves, the later counts.
            self.moves[node] = parent

    def name(self, id: str) -> str:
        return self.names.get(id) or id.partition(_SUFFIX)[0]

    def id_for(self, name: str) -> str:
        """Return the id of the category that has this name, or else one that no category has had."""
        return next((id for id in self.ids if self.name(id) == name), None) or self.unused_id(name)

    def unused_id(self, name: str) -> str:
        return next(id for id in chain([name], (f"{name}{_SUFFIX}{n}" for n in count(2))) if id not in self.ids)

    def meant(self, name: str, round: int | None = None, shown: Collection[str] = ()) -> str:
        """Return today's name for one that was typed on the page, or into a table of `round` with those names `shown`.

        A name such as `novel-001` means one category for good. Another may be given again once no table shows it.
        """
        if name not in self.former or name in map(self.name, self.ids):
            return name
        id, given_up = self.former[name]
        earlier = name in shown or (round is not None and round <= given_up and self.name(id) not in shown)
        return self.name(id) if is_unnamed(name) or earlier else name

    @property
    def used_names(self) -> set[str]:
        return {*map(self.name, self.ids), *self.former, *(id.partition(_SUFFIX)[0] for id in self.ids)}

    def upholds(self, round: int) -> bool:
        """Return whether nothing that steered a round has been undone since."""
        return round not in self.rounds or self.rounds[round][1] <= set(self.done)

    def position(self, round: int) -> int:
        """Return the number of the event that ended a round."""
        return self.rounds.get(round, (0,))[0]
