"""The samples in other people's WebDataset tars. Members are never decoded by name, so never unpickled."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from .images import SUFFIXES
from .samples import Measure, Remarks, Sample, label_of
from .tar_members import MOST_PADDING, TarMembers
from .vocabulary import COMPANION

_MOST_FIELDS = 100
_NOT_STORED = "it is a link, a sparse file or larger than 1 GB. Make the tar with --dereference --hard-dereference"

_Members = dict[str, tuple[int, bytes | None]]  # offsets and bytes, by suffix


class _Entry(NamedTuple):
    """The members that have one name up to its last dot."""

    key: str
    image: Sample | None
    label: str | None
    problem: str  # with the label
    described: bool  # whether it has members that are not images


def _by_key(members: TarMembers) -> Iterator[tuple[str, _Members]]:
    """Group neighbours by the last dot. WebDataset's first dot would merge `img.v0.jpg` and `img.v1.jpg`."""
    current, found, again = "", _Members(), _Members()
    for name, offset, content in members:
        key, _, suffix = name.rpartition(".")
        if not key or "/" in suffix or name[name.rfind("/") + 1] == ".":
            continue
        suffix = suffix.lower()
        if key == current and suffix in found and found[suffix][1] == content:
            again[suffix] = found[suffix]  # repeated unchanged, and so part of the next sample if one follows
            continue
        if key != current or suffix in found:
            if found:
                yield current, found
            current, found, again = key, again if key == current else {}, {}
        found[suffix] = offset, content
    if found:
        yield current, found


def _label(members: _Members, label_key: str | None, remarks: Remarks) -> str | None:
    """Without a key, a name in the JSON's `label` is preferred to `.cls`, and `.cls` to a number there."""

    def member(suffix: str) -> bytes:
        if (content := members[suffix][1]) is None:
            raise ValueError(_NOT_STORED)
        return content

    notes = json.loads(member("json")) if "json" in members else {}
    notes = notes if isinstance(notes, dict) else {}
    if len(remarks.fields) < _MOST_FIELDS:
        remarks.fields.update(notes)
    if label_key is None:
        named = notes.get("label")
        return label_of(named if isinstance(named, str) or "cls" not in members else member("cls"))
    if label_key not in notes and label_key not in members:
        return None
    remarks.fields.add(label_key)
    return label_of(notes[label_key] if label_key in notes else member(label_key))


def _entries(
    members: TarMembers, label_key: str | None, measure: Callable[[bytes], Measure], remarks: Remarks
) -> Iterator[_Entry]:
    for key, found in _by_key(members):
        try:
            label, problem = _label(found, label_key, remarks), ""
        except (ValueError, RecursionError) as error:
            label, problem = None, f"its label cannot be read: {error}"
        image, suffixes = None, [suffix for suffix in found if suffix in SUFFIXES]
        if len(suffixes) > 1:
            suffixes.sort(key=lambda suffix: suffix == "png")  # beside a photo, a PNG is its mask
            remarks.companions += [f"{key}.{suffix}" for suffix in suffixes[1:]]
        if suffixes:
            offset, content = found[suffixes[0]]
            measured = Measure(problem=_NOT_STORED) if content is None else measure(content)
            image = Sample(f"{key}.{suffixes[0]}", label, offset, measured)
        elif not label:
            remarks.ignored[f".{next(iter(found))}"] += 1
        yield _Entry(key, image, label, problem, len(found) > len(suffixes))


def _stem(entry: _Entry) -> str:
    """Return WebDataset's key, which ends at the first dot of the file's name. `0_mask` belongs to `0`."""
    end = entry.key.find(".", entry.key.rfind("/") + 1)
    return COMPANION.sub("", entry.key) if end < 0 else entry.key[:end]


def _one_image_each(stem: str, group: list[_Entry], remarks: Remarks) -> list[_Entry]:
    """Sort out members such as `0.jpg` and `0.mask.png`, or `0.input.png` and `0.cls`."""
    own = [n for n, entry in enumerate(group) if entry.key == stem]
    bare = [n for n, entry in enumerate(group) if entry.image and entry.key != stem and not entry.described]
    further = [n for n in bare if COMPANION.search(group[n].key)]
    if any(group[n].image for n in own):
        further = bare
    elif len(further) == sum(entry.image is not None for entry in group):
        further = []
    dropped = set(further)
    if (kept := [n for n in bare if n not in dropped]) and own:
        main = max(kept, key=lambda n: group[n].key.endswith(("image", "img", "input", "rgb")))
        group[main] = group[own[0]]._replace(image=group[main].image)
        dropped |= {own[0], *kept} - {main}
    remarks.companions += [image.path for n in sorted(dropped) if (image := group[n].image)]
    return [entry for n, entry in enumerate(group) if n not in dropped]


def tar_samples(
    members: TarMembers, label_key: str | None, measure: Callable[[bytes], Measure], remarks: Remarks
) -> Iterable[Sample]:
    """Yield one image for each sample, and fill in `remarks`. A sample that is repeated unchanged counts once."""
    seen = set[tuple[str, str | None, int]]()
    for stem, entries in groupby(_entries(members, label_key, measure, remarks), _stem):
        group = list(entries)
        for key, image, label, problem, _ in _one_image_each(stem, group, remarks) if len(group) > 1 else group:
            if image is None:
                remarks.lost += [key] if label or problem else []
            elif (whole := (image.path, label, image.measure.digest)) not in seen:
                seen.add(whole)
                measured = image.measure._replace(problem=problem) if problem else image.measure
                yield Sample(image.path, label, image.offset, measured)
    remarks.seekable, remarks.zeroed = not members.compressed, members.padding > MOST_PADDING
