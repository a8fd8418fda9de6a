"""A folder for each category, as `discover` and torchvision's `ImageFolder` read them."""

import csv
import io
from collections.abc import Collection
from pathlib import Path

from ...console import warn
from ...data.sources.tables import guarded
from ...data.sources.vocabulary import is_system_folder, means_unlabelled, split_of
from ...errors import some
from .album import Album
from .naming import distinct, file_names, safe
from .placing import LISTED, Entry, place

SOURCES = ".sources.csv"  # Hidden, so that no program takes it for a class.


def _folder_names(categories: Collection[str]) -> dict[str, str]:
    """Names that `discover` reads as classes. `train` is one, unless it stands alone or beside a `test`."""
    names = {category: safe(category) for category in categories}
    splits = {split_of(name) for name in names.values()}
    as_splits = "test" in splits or splits == {"train"}

    def misread(name: str) -> bool:
        return means_unlabelled(name) or is_system_folder(name) or (as_splits and split_of(name) == "train")

    return distinct({category: ("category-" * misread(name) + name, "") for category, name in names.items()})


def write(album: Album, out: Path, copy: bool) -> None:
    album.require_apart(out)
    folders = _folder_names({photo.answer["category"] for photo in album.photos})
    names, entries = file_names([photo.path for photo in album.photos]), {}
    for photo in album.photos:
        folder = folders[photo.answer["category"]] + "/junk" * bool(photo.answer["quality"])
        entries[f"{folder}/{names[photo.path]}"] = Entry.photo(photo.file, photo.sha256, copy)
    sources = io.StringIO()
    rows = ((guarded(name), photo.answer["source"]) for name, photo in zip(entries, album.photos, strict=True))
    csv.writer(sources).writerows([("path", "source"), *rows])
    entries[SOURCES] = Entry.text(sources.getvalue().encode(errors="backslashreplace").decode())
    place(out, "folders", entries, {photo.content for photo in album.photos})
    if renamed := [category for category, name in folders.items() if name != category]:
        places = some([folders[category] for category in renamed], LISTED)
        warn(f"the names {some(renamed, LISTED)} do not suit a folder. Their photos are in {places}.")
