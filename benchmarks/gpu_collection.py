"""A pytest plug-in for `make gpu-check`, under which only files that can hold a GPU test are imported.

The others may import anything, and an offline machine has only what the bundle brings.
"""

from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Pass over a file or a folder unless the mark is written in it, or in a conftest.py above it."""
    if not collection_path.is_relative_to(config.rootpath / "tests"):
        return None
    above = [folder / "conftest.py" for folder in collection_path.parents if folder.is_relative_to(config.rootpath)]
    sources = (path for path in (*above, collection_path, *collection_path.rglob("*.py")) if path.suffix == ".py")
    return None if any(path.is_file() and "mark.gpu" in path.read_text() for path in sources) else True
