import shutil

import pytest


@pytest.fixture
def run(discovered, tmp_path):
    """A copy of `discovered`, whose photos have moved with it."""
    shutil.copytree(discovered, tmp_path, dirs_exist_ok=True)
    (origin := tmp_path / "run/.origin.json").write_text(origin.read_text().replace(str(discovered), "/gone"))
    return tmp_path / "run"
