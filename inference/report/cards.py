"""A card for each category, and the tree that they hang in."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np

from ...data.ids import Ids
from ...data.shards import Shards
from ...data.shards.derived import derived
from ...data.sources.images import open_stored
from ...data.taxonomy import Taxonomy
from ..mixed import MIXED, mixed_chances, unit
from .subject import Subject

MOST_CARDS, MOST_PHOTOS, MOST_DOUBTS = 400, 1200, 60
TYPICAL, DOUBTFUL = 8, 4  # photos on a card, while there is room
SURE = 0.9
THUMBNAIL = 192


@dataclass
class Photo:
    image: int
    note: str
    path: str = ""
    source: str = ""


@dataclass
class Card:
    number: int
    name: str
    novel: bool
    size: int
    labelled: int
    confidence: float | None  # the mean of those that are not labelled
    mixed: bool
    ancestors: list[str]
    strength: str  # of the suggestion that a new category lies under those
    nearest: tuple[str, float] | None
    typical: list[Photo]
    doubtful: list[Photo]


@dataclass
class Branch:
    name: str
    size: int = 0
    novel: int = 0
    card: Card | None = None
    children: list["Branch"] = field(default_factory=list)


def _mixed(subject: Subject) -> np.ndarray:
    """By category: whether it may be two kinds. Without a clustering, the map's sample of features stands in."""
    if subject.mixed is not None:
        return subject.mixed
    assigned, count = subject.assigned, len(subject.description.categories)
    category, confidence = (column[assigned.mapped] for column in assigned.answers[:2])
    return mixed_chances(assigned.features, category, confidence, count) >= MIXED


def _strength(subject: Subject, tree: Taxonomy, number: int) -> str:
    """Of a new category's place: the clustering's chance in a given tree, or else its likeness to the others there."""
    names = subject.description.categories
    parent = tree.parents[tree.index[names[number]]]
    if names[number] in subject.placed:
        return f"{min(0.99, subject.placed[names[number]]):.0%} likely"
    others = [n for n, name in enumerate(names) if n != number and parent in tree.paths[tree.index[name]]]
    centres = unit(subject.assigned.centroids)
    return (
        f"{max(0, (centres[others] @ centres[number]).max()):.0%} like the closest there" if others else "alone there"
    )


def make_cards(subject: Subject, tree: Taxonomy) -> list[Card]:
    """New categories first, and each kind by size. Past `MOST_CARDS`, the smallest are left out."""
    assigned, names, known = subject.assigned, subject.description.categories, len(subject.description.known)
    category, confidence = assigned.answers[:2]
    sizes, centroids = np.bincount(category, minlength=len(names)), unit(assigned.centroids)
    shown = sorted((-sizes).argsort(kind="stable")[:MOST_CARDS].tolist(), key=lambda number: number < known)
    sound = assigned.faults.sound if assigned.faults else True  # junk and copies are on no card
    room = min(1, MOST_PHOTOS / (len(shown) * (TYPICAL + DOUBTFUL)))

    def photos(places: np.ndarray) -> list[Photo]:
        return [Photo(int(assigned.ids[p]), f"{confidence[p]:.0%}" if confidence[p] < SURE else "") for p in places]

    cards, mixed = [], _mixed(subject)
    for number in shown:
        members = np.flatnonzero((category == number) & (sound | assigned.labelled))
        free = members[~assigned.labelled[members]]
        worst_first = free[np.lexsort((assigned.strength[free], confidence[free].clip(max=SURE)))]
        doubtful = worst_first[: min(round(DOUBTFUL * room), len(members) // 2)]
        rest = np.setdiff1d(members, doubtful)
        typical = rest[(-assigned.strength[rest]).argsort(kind="stable")][: round(TYPICAL * room)]
        cosines = np.where(np.arange(known) == number, -2, centroids[:known] @ centroids[number])
        path = list(dict.fromkeys(tree.paths[tree.index[names[number]]].tolist()))
        cards.append(
            Card(
                number,
                names[number],
                novel=number >= known,
                size=len(members),
                labelled=len(members) - len(free),
                confidence=float(confidence[free].mean()) if len(free) else None,
                mixed=bool(mixed[number]),
                ancestors=[tree.names[node] for node in path[1:-1]],
                strength=_strength(subject, tree, number) if number >= known else "",
                nearest=(names[cosines.argmax()], float(cosines.max()))
                if len(members) and cosines.max(initial=-2) > -2
                else None,
                typical=photos(typical),
                doubtful=photos(doubtful),
            )
        )
    return cards


def make_branches(subject: Subject, tree: Taxonomy, cards: list[Card]) -> Branch:
    """The nodes above the cards, and the subgroups under them."""
    branches = [Branch(name) for name in tree.names]
    for card in cards:
        leaf = branches[tree.index[card.name]]
        leaf.size, leaf.novel, leaf.card = card.size, card.novel, card
    for node in reversed(range(1, len(branches))):
        if (branch := branches[node]).card or branch.children:
            parent = branches[tree.parents[node]]
            parent.size, parent.novel = parent.size + branch.size, parent.novel + branch.novel
            parent.children.insert(0, branch)
    for fine, size in zip(*np.unique(subject.assigned.subgroup, return_counts=True), strict=True):
        if fine >= 0 and (name := subject.assigned.subgroups[fine][1]) in tree.index:
            branches[tree.parents[tree.index[name]]].children.append(Branch(name, int(size)))
    return branches[0]


def _thumbnail(stored: bytes) -> bytes:
    image = open_stored(stored)
    image.draft("RGB", (THUMBNAIL, THUMBNAIL))
    image, out = image.convert("RGB"), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(out, "WEBP", quality=55, lossless=max(image.size) <= 32, method=2)
    return out.getvalue()


def thumbnails(shards: Shards, ids: Ids) -> list[bytes]:
    return derived(shards, ids, f"thumbnails-{THUMBNAIL}", _thumbnail)


def develop(subject: Subject, photos: list[Photo]) -> None:
    """Give each photo its path and its thumbnail."""
    wanted = {photo.image for photo in photos}
    paths = {image: path for image, path in enumerate(subject.paths or subject.shards.paths()) if image in wanted}
    made = thumbnails(subject.shards, np.array([photo.image for photo in photos], np.int64))
    for photo, thumbnail in zip(photos, made, strict=True):
        photo.path, photo.source = paths[photo.image], f"data:image/webp;base64,{base64.b64encode(thumbnail).decode()}"
