"""Training and discovery on a real GPU."""

import shutil
from unittest import mock

import pytest
import torch
from forked import one_rank_process
from helpers import TRAINED, assert_same_bits, categories, checkpoint_tensors, losses, unsorted_photos
from small_runs import FEW, METHODS, launch, small

import taxoscope

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cpu(own_cache, tmp_path_factory):
    with one_rank_process(CUDA_VISIBLE_DEVICES="", TAXOSCOPE_CACHE=str(tmp_path_factory.mktemp("cpu"))) as call:
        yield call


@pytest.fixture(scope="module")
def gpu(own_cache):
    """Without TF32, in which torch would run float32 convolutions with ten bits of precision."""
    with one_rank_process(TAXOSCOPE_DETERMINISTIC="1", NVIDIA_TF32_OVERRIDE="0") as call:

        def without_falling_back(*arguments, **options):
            result = call(*arguments, **options)
            assert "cannot be used" not in call.said
            return result

        yield without_falling_back


def train_and_count_replays(*arguments, **options):
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
        return taxoscope.train(*arguments, **options), replays.call_count


@pytest.mark.parametrize(("recipe", "settings", "graphs"), METHODS)
def test_each_method_gives_the_cpus_losses(cpu, gpu, photos, vit_folder, tmp_path, recipe, settings, graphs):
    settings = small(recipe, settings, None if graphs else vit_folder)
    expected = cpu(taxoscope.train, recipe, photos, tmp_path / "cpu", overrides=settings)
    results, replays = gpu(train_and_count_replays, recipe, photos, tmp_path / "gpu", overrides=settings)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)
    assert results["all"] == expected["all"] == gpu(taxoscope.evaluate, tmp_path / "gpu")["all"]
    if recipe.endswith(("taxogcd", "taxoscope")):
        adapted = gpu(taxoscope.evaluate, tmp_path / "gpu", adapt=True)
        assert adapted["cpb"] == cpu(taxoscope.evaluate, tmp_path / "cpu", adapt=True)["cpb"]
    assert [launch(tmp_path / run)["kernels"] for run in ("cpu", "gpu")] == ["torch", "fused"]
    assert replays == graphs * (4 + 1)  # each step, and the check


@pytest.mark.parametrize("stage", [0, 2])
def test_a_resume_in_bfloat16_repeats_every_bit(gpu, photos, tmp_path, stage):
    run, settings = tmp_path / "run", FEW | {"train.batch_size": 16, "train.zero_stage": stage}
    gpu(taxoscope.train, "cifar100_tida", photos, run, overrides=settings)
    unbroken = checkpoint_tensors(run, 4)
    shutil.rmtree(run / "checkpoints/step-4")
    (run / "results.json").unlink()
    gpu(taxoscope.train, "cifar100_tida", photos, run, overrides=settings)
    assert_same_bits(checkpoint_tensors(run, 4), unbroken)
    assert (launch(run)["from_step"], launch(run)["precision"]) == (2, "bf16")


@pytest.mark.parametrize("finetune", [False, True])
def test_discover_and_predict(discover, tmp_path, finetune):
    tints = unsorted_photos(tmp_path / "photos")
    rows = discover(settings=TRAINED | {"method.finetune": True} if finetune else {})
    assert sorted(categories(rows, tints)) == [["crane"], ["egret"], ["heron"], ["novel-001"], ["novel-002"]]
    predicted = taxoscope.load(tmp_path / "run").predict(tmp_path / "photos")
    assert categories({row["path"]: row for row in predicted}, tints) == categories(rows, tints)
