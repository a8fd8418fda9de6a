import pytest
from helpers import small_discovery, unsorted_photos

import taxoscope


@pytest.fixture
def names():
    """Of the known classes in `discovered`. Each means something to a browser, a spreadsheet or a plot."""
    return ["<img src=x onerror=alert(1)>", "=1+1", "$a_{$\"'&amp;<!--<script>"]


@pytest.fixture
def discovered(once, rank, vit_folder, names):
    def build(folder):
        unsorted_photos(folder / "photos", names)
        settings = small_discovery(vit_folder) | {"train.precision": "fp32"}  # as ONNX is, on any processor
        rank(taxoscope.discover, folder / "photos", folder / "run", overrides=settings)

    return once("discovered", build)
