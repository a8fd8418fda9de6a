"""What moving files says. A photo that is put into a class's folder gets that label, and a renamed folder renames."""

import os
from collections import Counter, defaultdict

from ...console import say
from ...errors import some
from ..scanning import Scan
from .events import Event
from .replay import Assignments
from .statements import Statements


def renamed_folders(scan: Scan, current: Assignments) -> Event | None:
    """A folder has been renamed if most of its photos are in one that held no other class, and it was not emptied."""
    said, today = current.said, defaultdict[str, list[str]](list)
    for content, label in zip(scan.contents, scan.labels or (), strict=False):
        today[content].append(label)
    became, places = defaultdict[str, Counter[str]](Counter), dict[str, str]()
    for image, (content, own) in enumerate(zip(current.round.inputs.contents, current.round.inputs.own, strict=True)):
        if (id := current.refiled.get(image, own)) and content in today:
            became[id].update(today[content])
            places[id] = os.path.dirname(current.paths[image])
    staying = {label for label, id in said.folders.items() if id in became and became[id][label]}
    held, event = {*map(os.path.dirname, scan.paths)}, Event(origin="files")
    for label, id in said.folders.items():
        if id in places and places[id] not in held and (scan.root / places[id]).is_dir():
            continue
        if id in became and label not in staying and (new := became[id].most_common(1)[0][0]) and new not in staying:
            event.folders = {label: "", **event.folders, new: id}
            event.names[id] = new
    return event if event.names else None


def new_folders(scan: Scan, said: Statements) -> Event | None:
    """A new folder stands for the category of its name. It gives its own spelling to one that has no folder."""
    labels, event = sorted({*(scan.labels or ())} - {""}), Event(origin="files")
    bound = {said.folders.get(label) for label in labels}
    typed = {said.name(id).casefold(): id for id in said.ids if id not in bound and said.name(id) not in labels}
    for label in labels:
        if not said.folders.get(label):
            id = typed.pop(label.casefold(), None) or said.id_for(said.meant(label))
            if said.meant(label) == label and said.name(id) != label:
                event.names[id] = label
            elif said.names.get(id) == label:  # The folder keeps its name even if that naming is undone.
                id = said.unused_id(label)
            event.folders[label] = id
    return event if event.folders else None


def refiled_photos(scan: Scan, current: Assignments) -> Event | None:
    """Note where photos are now. One that has come into a class's folder loses its earlier correction."""
    said, event, today = current.said, Event(origin="files"), dict[str, tuple[str, str]]()
    before = current.whereabouts(images[0] for images in current.round.images.values())
    for image, (content, path) in enumerate(zip(scan.contents, scan.paths, strict=True)):
        own = said.folders.get(scan.labels[image], "") if scan.labels else before.get(content, ("", ""))[1]
        if content not in today or own > today[content][1]:
            today[content] = path, own
    files = set(zip(scan.contents, scan.paths, strict=True))
    for content, (path, own) in today.items():
        earlier = before.get(content) or said.photos.get(content)
        copies = len(twins := current.round.images.get(content, ())) > 1
        if earlier is None or (own == earlier[1] and (path == earlier[0] or copies)):
            continue
        if copies and said.photos.get(content) == (path, own):
            continue
        event.photos[content] = path, own
        event.left += [old for n in twins if copies and (content, old := current.round.paths[n]) not in files]
        if own and own != earlier[1] and content in said.labels:
            event.labels[content] = own if copies or (content, earlier[0]) in files else None  # A copy shares it.
    if lapsed := [event.photos[content][0] for content in event.labels]:
        say(f"{len(lapsed):,} corrected photos have since been moved, and their new folders count: {some(lapsed)}.")
    return event if event.photos else None
