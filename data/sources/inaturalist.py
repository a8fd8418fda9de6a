"""iNaturalist 2021, whose folders are named `00000_Kingdom_Phylum_Class_Order_Family_Genus_epithet`."""

import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ...console import progress, say
from .images import is_image_name
from .source import Item, Source
from .tables import tidy
from .vocabulary import is_system_folder

Lineage = tuple[str, ...]  # the names from the root down to one taxon

# In order of preference. The names that start with the year are torchvision's.
_TRAINING, _VALIDATION = ("train", "2021_train", "train_mini", "2021_train_mini"), ("val", "2021_valid")
SIGNS = tuple(f"{split}/{'[0-9]' * 5}{'_*' * 7}/*.jpg" for split in (*_TRAINING, *_VALIDATION))
_SPECIES = re.compile(r"\d{5}(_[^_]*){7,}")


def _lineage(folder: str) -> Lineage:
    """A rank that the makers left empty is passed over."""
    _, *ranks, epithet = tidy(folder).split("_", 7)
    return "Life", *filter(None, ranks), f"{ranks[-1]} {epithet}".strip()


def _unique_names(lineages: Collection[Lineage]) -> dict[Lineage, str]:
    """Name every taxon. Namesakes, such as the gannet and the mulberry `Morus`, add ancestors until they differ."""
    waiting = {lineage[:depth] for lineage in lineages for depth in range(1, len(lineage) + 1)}
    names: dict[Lineage, str] = {}
    for ancestors in range(max(map(len, waiting))):
        tried = {
            taxon: f"{taxon[-1]} ({', '.join(taxon[-1 - ancestors : -1])})".removesuffix(" ()") for taxon in waiting
        }
        uses = Counter(tried.values())
        names |= {taxon: name for taxon, name in tried.items() if uses[name] == 1}
        waiting -= names.keys()
    return names


def _species_folders(split: Path) -> list[str]:
    folders = sorted(path.name for path in split.iterdir() if path.is_dir())
    folders = [name for name in folders if not (name.startswith(".") or is_system_folder(name))]
    if odd := next((name for name in folders if not _SPECIES.fullmatch(name)), None):
        raise ValueError(f"the folder {split.name}/{odd} is not named after a species")
    return folders


def read_inaturalist(root: Path, source: Source) -> None:
    """A class is named `Genus epithet`, in the makers' order. `val` is the test split: `public_test` has no labels."""
    found = (next((name for name in names if (root / name).is_dir()), None) for names in (_TRAINING, _VALIDATION))
    splits = dict(zip(filter(None, found), ("train", "test"), strict=False))
    say(f"Taking {' and '.join(f'{theirs}/ as {split} data' for theirs, split in splits.items())}.")
    folders = [(theirs, name) for theirs in splits for name in _species_folders(root / theirs)]
    lineages = {name: _lineage(name) for name in sorted(name for _, name in folders)}
    names = _unique_names(lineages.values())
    source.order = [names[lineage] for lineage in lineages.values()]
    source.edges = sorted((names[taxon[:-1]], name) for taxon, name in names.items() if len(taxon) > 1)
    with progress("Listing species", len(folders)) as show:
        for done, (theirs, name) in enumerate(folders, 1):
            for file in sorted(os.listdir(folder := root / theirs / name)):
                if is_image_name(file):
                    item = Item(f"{theirs}/{name}/{file}", f"{folder}/{file}")
                    source.add(item, names[lineages[name]], splits[theirs])
                else:
                    source.ignore(file)
            show(done, "")
