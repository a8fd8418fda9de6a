import pytest
from helpers import photo_folder

import taxoscope


@pytest.fixture
def photos(once):
    def pack(folder):
        folder.mkdir()
        tree = "".join(f"mod{number % 2},class{number:02d}\n" for number in range(4))
        (folder / "tree.csv").write_text(f"parent,child\n{tree}")
        source = photo_folder(folder / "in", train=6, test=2, size=(90, 60), suffix="jpg")
        taxoscope.pack(source, folder / "shards", taxonomy=folder / "tree.csv")

    return once("small photos", pack) / "shards"
