import json

import pytest
from helpers import command, losses, train_arguments

pytestmark = pytest.mark.gpu


def test_the_fast_path_gives_the_cpus_losses(digits, tmp_path):
    settings = {"train.steps": 8, "train.zero_stage": 1}
    command(*train_arguments(digits, tmp_path / "cpu", settings), env={"CUDA_VISIBLE_DEVICES": ""})
    done = command(*train_arguments(digits, tmp_path / "gpu", settings), env={"TAXOSCOPE_DETERMINISTIC": "1"})
    assert json.loads((tmp_path / "gpu/run.json").read_text())["launches"][0]["kernels"] == "fused"
    assert "cannot be used" not in done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)
