import shutil

import pytest


@pytest.fixture
def run(discovered, tmp_path):
    """A copy of `discovered`, with its own photos."""
    shutil.copytree(discovered, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"
