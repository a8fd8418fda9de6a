"""One file of COCO Camera Traps JSON, with a label for each whole image."""

import hashlib
import json
import warnings
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pillow_heif
from PIL import ExifTags, Image

from ...errors import TaxoscopeError
from ...storage import replacing, require_replaceable
from .album import Album, Photo

_CHECKSUM = "taxoscope_sha256"  # in `info`, of all the rest


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _is_unchanged_export(path: Path) -> bool:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        content = json.loads(path.read_bytes())
        return bool(content["info"].pop(_CHECKSUM) == _checksum(content))
    return False


def _image(photo: Photo) -> dict[str, Any]:
    """The size is the upright original's. The format's own checker wants a location, which no run knows."""
    found: dict[str, Any] = {"id": photo.path, "file_name": photo.path, "location": "unknown"}
    # These fields are optional, and Pillow raises many types on damaged metadata.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(photo.file) as image:
        found["width"], found["height"] = image.size
        exif = image.getexif()
        if exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF":  # Pillow turns that itself
            found["height"], found["width"] = image.size
        taken = exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
        found["datetime"] = str(datetime.strptime(taken, "%Y:%m:%d %H:%M:%S"))
    return found


def write(album: Album, out: Path) -> None:
    if out.is_dir():
        raise TaxoscopeError(f"{out} is a folder, and --format coco writes a file. Give one, such as {out}/coco.json.")
    require_replaceable(out, _is_unchanged_export, "an unedited export of --format coco")
    pillow_heif.register_heif_opener()
    photos = {photo.answer["category"]: photo for photo in album.photos}
    # The format keeps 0 for "empty".
    numbers = {name: n for n, name in enumerate(sorted(photos.keys() - {"empty"}), 1)} | {"empty": 0}
    content: dict[str, Any] = {
        "info": {"version": str(album.round), "description": f"Categories from round {album.round} of Taxoscope"},
        "categories": [
            {"id": numbers[name], "name": name, "supercategory": photo.answer["parent"], "lineage": photo.lineage}
            for name, photo in sorted(photos.items(), key=lambda item: numbers[item[0]])
        ],
        "images": [_image(photo) for photo in album.photos],
        "annotations": [
            {"id": photo.path, "image_id": photo.path, "category_id": numbers[photo.answer["category"]]}
            | {key: cell for key, cell in photo.answer.items() if key not in ("path", "category", "parent", "id")}
            for photo in album.photos
        ],
    }
    content["info"][_CHECKSUM] = _checksum(content)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n")
