"""CUB-200-2011 and Herbarium 2019, for which torchvision has no reader."""

from pathlib import Path

from .images import is_image_name
from .source import Item, Source


def _by_id(table: Path) -> dict[str, str]:
    rows = (line.strip().split(maxsplit=1) for line in table.read_text().splitlines())
    return dict(filter(None, rows))


def read_cub(folder: Path, source: Source) -> None:
    """A class keeps its folder's name, as in `001.Black_footed_Albatross`, and so its makers' order."""
    is_training = _by_id(folder / "train_test_split.txt")
    for image, path in _by_id(folder / "images.txt").items():
        if image not in is_training:
            raise ValueError(f"train_test_split.txt lacks image {image}")
        item = Item(f"images/{path}", str(folder / "images" / path))
        source.add(item, path.partition("/")[0], "train" if is_training[image] == "1" else "test")


def read_herbarium(folder: Path, source: Source) -> None:
    """The validation images are the test split, since `small-test` has no labels."""
    for split, theirs in (("train", "small-train"), ("test", "small-validation")):
        for file in sorted(folder.glob(f"{theirs}/[0-9]*/*")):
            if is_image_name(file.name):
                source.add(Item(file.relative_to(folder).as_posix(), str(file)), file.parent.name, split)
            else:
                source.ignore(file.name)
