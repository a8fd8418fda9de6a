"""Labels in the two standards for camera traps: Camtrap DP, and COCO Camera Traps."""

import json
import posixpath
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TaxoscopeError
from .label_names import SEVERAL
from .tables import has_columns, read_records, require_small, tidy

_MISSING = ("", "NA", "NaN", "nan")  # Camtrap DP's `missingValues`
_NO_ANIMAL = ("blank", "empty", "human", "vehicle")
_UNNAMED = "unidentified animal"
_OBSERVED: tuple[str, ...] = (
    "observationtype",
    "scientificname",
    "mediaid",
    "deploymentid",
    "eventstart",
    "eventend",
    "sequenceid",
)
_OBSERVED += ("classificationmethod",)
_MEDIA = ("mediaid", "filepath", "filename", "deploymentid", "timestamp", "sequenceid", "filemediatype")


class Labelled(NamedTuple):
    place: str  # in the file, for a message
    paths: tuple[str, ...]  # ways to name the image, the surest first
    label: str


def _labelled(seen: Sequence[tuple[str, tuple[str, ...], set[str]]]) -> Iterator[Labelled]:
    for place, paths, names in seen:
        yield Labelled(place, paths, SEVERAL.join(sorted(names)))


def _coco(content: dict[str, Any]) -> Iterator[Labelled]:
    classes = {str(category["id"]): tidy(str(category["name"])) for category in content["categories"]}
    own, of_sequence = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for note in content.get("annotations", ()):
        kind = of_sequence if note.get("sequence_level_annotation") else own
        kind[str(note["image_id"])].add(classes[str(note["category_id"])])
    images = {str(image["id"]): str(image["file_name"]) for image in content["images"]}
    return _labelled([(f"image {key}", (path,), own[key] or of_sequence[key]) for key, path in images.items()])


def _rows(table: Path, required: tuple[str, ...], columns: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str]]]:
    for line, row in read_records(table, required, columns):
        yield line, {column: "" if cell in _MISSING else cell for column, cell in row.items()}


def _time(text: str, table: Path, line: int) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise TaxoscopeError(f"{table}, line {line}: {text!r} is no time. Write 2024-05-31T08:25:38Z.") from None


def _camtrap(media: Path, observations: Path) -> Iterator[Labelled]:
    """An observation of an image counts before one of its event, which covers a stretch of a deployment's time."""
    images = [row for row in _rows(media, _MEDIA[:2], _MEDIA) if row[1]["filemediatype"][:5] in ("image", "")]
    times, sequences = defaultdict(list), defaultdict(list)
    for line, row in images:
        sequences[row["sequenceid"]].append(row["mediaid"])
        if row["timestamp"]:
            times[row["deploymentid"]].append((_time(row["timestamp"], media, line), row["mediaid"]))
    for deployment in times.values():
        deployment.sort()
    own, of_event = defaultdict(set), defaultdict(set)
    for line, row in _rows(observations, _OBSERVED[:1], _OBSERVED):
        kind = row["observationtype"].casefold()
        name = (row["scientificname"] or _UNNAMED) if kind == "animal" else kind if kind in _NO_ANIMAL else ""
        if row["classificationmethod"].casefold() == "machine":
            continue
        if row["mediaid"]:
            own[row["mediaid"]].add(name)
        elif row["sequenceid"]:  # before version 1.0
            for image in sequences[row["sequenceid"]]:
                of_event[image].add(name)
        else:
            start, end = (_time(row[column], observations, line) for column in ("eventstart", "eventend"))
            shots = times[row["deploymentid"]]
            first, last = bisect_left(shots, start, key=lambda s: s[0]), bisect_right(shots, end, key=lambda s: s[0])
            for _, image in shots[first:last]:
                of_event[image].add(name)
    seen, uses = [], Counter(row["filename"] for _, row in images)
    for line, row in images:
        name, key = row["filename"] or posixpath.basename(row["filepath"]), row["mediaid"]
        paths = row["filepath"], f"{row['deploymentid']}/{name}", key, *[name] * (uses[name] == 1)
        seen.append((f"line {line} of {media.name}", paths, own[key] - {""} or of_event[key]))
    return _labelled(seen)


def _from_json(file: Path) -> Iterator[Labelled]:
    require_small(file)
    try:
        content = json.loads(file.read_bytes())
        if "resources" not in content:
            return _coco(content)
        tables = {resource["name"]: resource.get("path") for resource in content["resources"]}
        return _camtrap(file.parent / tables["media"], file.parent / tables["observations"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else "a part of it is not as the standard says"
        raise TaxoscopeError(
            f"{file} is neither COCO Camera Traps nor a Camtrap DP package: {problem}. Give one of those, or a table "
            "with the columns path and label."
        ) from None


def read_camera_traps(file: Path) -> Iterator[Labelled] | None:
    """From either standard's JSON, or a Camtrap DP package's folder or tables. None for any other table."""
    if (file / "datapackage.json").is_file():
        return _from_json(file / "datapackage.json")
    if file.suffix.casefold() == ".json":
        return _from_json(file)
    if has_columns(file, "observationid", "observationtype"):
        return _camtrap(file.with_name("media.csv"), file)
    if has_columns(file, "mediaid", "filepath", "deploymentid") and not has_columns(file, "label"):
        return _camtrap(file, file.with_name("observations.csv"))
    return None
