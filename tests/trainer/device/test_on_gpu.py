import json

import pytest
from helpers import TRAINED, categories, command, losses, train_arguments, unsorted_photos

import taxoscope

pytestmark = pytest.mark.gpu


def test_the_fast_path_gives_the_cpus_losses(digits, tmp_path):
    settings = {"train.steps": 8, "train.zero_stage": 1}
    command(*train_arguments(digits, tmp_path / "cpu", settings), env={"CUDA_VISIBLE_DEVICES": ""})
    done = command(*train_arguments(digits, tmp_path / "gpu", settings), env={"TAXOSCOPE_DETERMINISTIC": "1"})
    assert json.loads((tmp_path / "gpu/run.json").read_text())["launches"][0]["kernels"] == "fused"
    assert "cannot be used" not in done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)


@pytest.mark.parametrize("finetune", [False, True])
def test_discover_and_predict(discover, tmp_path, finetune):
    tints = unsorted_photos(tmp_path / "photos")
    rows = discover(settings=TRAINED | {"method.finetune": True} if finetune else {})
    assert sorted(categories(rows, tints)) == [["crane"], ["egret"], ["heron"], ["novel-001"], ["novel-002"]]
    predicted = taxoscope.load(tmp_path / "run").predict(tmp_path / "photos")
    assert categories({row["path"]: row for row in predicted}, tints) == categories(rows, tints)


def test_taxo_gcd_gives_the_cpus_losses(digits, vit_folder, tmp_path):
    (tmp_path / "tree.csv").write_text("parent,child\n" + "".join(f"mod{n % 2},{n}\n" for n in range(10)))
    words = [f"model.backbone={vit_folder}", "model.image_size=32", "split.known_classes=5", "split.taxonomy=tree.csv"]
    words += ["train.steps=4", "train.batch_size=8", "train.precision=fp32", "log.every=1", "tracking.enabled=false"]
    for run, env in (("cpu", {"CUDA_VISIBLE_DEVICES": ""}), ("gpu", {})):
        command("train", "cifar100_hier_taxogcd", "--data", digits, "--run", run, *words, env=env, cwd=tmp_path)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.02)
