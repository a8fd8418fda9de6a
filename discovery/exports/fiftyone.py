"""A folder of the type `fiftyone.types.FiftyOneDataset`."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from .album import Album, Photo
from .naming import file_names
from .placing import Entry, place

VERSION = "1.0.0"  # of FiftyOne, whose layout this is. Later ones migrate it as they load it.
_COLUMNS = dict.fromkeys(("path", "parent", "node", "quality", "duplicate_of", "source"), "String") | {
    "novel": "Boolean",
    "unfamiliar": "Boolean",
}


def _field(name: str, kind: str, **more: Any) -> dict[str, Any]:
    return {"name": name, "ftype": f"fiftyone.core.fields.{kind}Field", **more}


def _metadata(album: Album) -> dict[str, Any]:
    key, strings = _field("id", "ObjectId", db_field="_id"), {"subfield": "fiftyone.core.fields.StringField"}
    tags = _field("tags", "List", **strings)
    label = [key, tags, _field("label", "String"), _field("confidence", "Float"), _field("logits", "Vector")]
    sizes = [_field(name, "Int") for name in ("size_bytes", "width", "height", "num_channels")]

    def embedded(name: str, kind: str, fields: list[dict[str, Any]]) -> dict[str, Any]:
        return _field(name, "EmbeddedDocument", embedded_doc_type=f"fiftyone.core.{kind}", fields=fields)

    return {
        "name": "taxoscope",
        "version": VERSION,
        "media_type": "image",
        "info": {"taxoscope_round": album.round},
        "classes": {"category": sorted({photo.answer["category"] for photo in album.photos})},
        "sample_fields": [
            key,
            _field("filepath", "String"),
            tags,
            embedded("metadata", "metadata.ImageMetadata", [*sizes, _field("mime_type", "String")]),
            *(_field(name, "DateTime", read_only=True) for name in ("created_at", "last_modified_at")),
            embedded("category", "labels.Classification", label),
            _field("lineage", "List", **strings),
            *(_field(name, kind) for name, kind in _COLUMNS.items()),
        ],
    }


def _sample(photo: Photo, file: str) -> dict[str, Any]:
    answer, digest = photo.answer, hashlib.sha256(ascii(photo.path).encode()).hexdigest()
    label = {"_id": {"$oid": digest[:24]}, "_cls": "Classification", "tags": []}
    return {
        "filepath": file,
        "tags": photo.flags,
        "_media_type": "image",
        "_rand": 0.999 + int(digest[24:32], 16) / 2**32 / 1000,  # by which FiftyOne shuffles
        "category": label | {"label": answer["category"], "confidence": answer["confidence"]},
        "lineage": photo.lineage,
        **{key: cell for key, cell in answer.items() if key in _COLUMNS},
    }


def write(album: Album, out: Path, copy: bool) -> None:
    """Samples name the originals, except where a path is not UTF-8, which FiftyOne cannot store."""
    album.require_apart(out)
    names, entries, samples = file_names([photo.path for photo in album.photos]), {}, []
    for photo in album.photos:
        file = str(album.root / photo.path)
        if copy or re.search(r"[\ud800-\udfff]", file):
            entries[file := f"data/{names[photo.path]}"] = Entry.photo(photo.file, photo.sha256, copy)
        samples.append(_sample(photo, file))
    entries["samples.json"] = Entry.text(json.dumps({"samples": samples}))
    entries["metadata.json"] = Entry.text(json.dumps(_metadata(album), indent=2))
    place(out, "fiftyone", entries, {photo.content for photo in album.photos})
