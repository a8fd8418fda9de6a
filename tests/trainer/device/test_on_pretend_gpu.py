"""The GPU's code paths, on tests/pretend_gpu. None of this is a run on a GPU."""

import gc
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from foreign import timm_tars
from forked import place
from helpers import (
    TRAINED,
    assert_same_bits,
    categories,
    checkpoint_tensors,
    losses,
    small_discovery,
    table,
    unsorted_photos,
)
from pretend_gpu import GPU
from pretend_gpu.process import process
from small_runs import FEW, METHODS, STEADY, launch, small

import taxoscope
from benchmarks import host
from taxoscope import TaxoscopeError

GB = 2**30


def train(recipe, data, run, settings, **device):
    """Returns the results, the graphs replayed, and the streams that exist."""
    vars(GPU).update(device)
    with GPU.counting() as counts:
        results = taxoscope.train(recipe, data, run, overrides=settings)
    return results, counts["training", "replays"], len(GPU.streams)


@pytest.mark.parametrize(("recipe", "settings", "graphs"), METHODS)
def test_each_method_gives_the_cpus_losses(pretend_gpu, rank, photos, vit_folder, tmp_path, recipe, settings, graphs):
    settings = small(recipe, settings, None if graphs else vit_folder)
    expected = rank(taxoscope.train, recipe, photos, tmp_path / "cpu", overrides=settings)
    results, replays, _ = pretend_gpu(train, recipe, photos, tmp_path / "gpu", settings)
    assert "cannot be used" not in pretend_gpu.said
    assert (launch(tmp_path / "gpu")["device"], launch(tmp_path / "gpu")["kernels"]) == ("Pretend GPU", "fused")
    assert replays == graphs * (4 + 1)  # each step, and the check
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)
    assert results["all"] == expected["all"] == pretend_gpu(taxoscope.evaluate, tmp_path / "gpu")["all"]
    if recipe.endswith(("taxogcd", "taxoscope")):
        adapted = pretend_gpu(taxoscope.evaluate, tmp_path / "gpu", adapt=True)
        assert adapted["cpb"] == taxoscope.evaluate(tmp_path / "cpu", adapt=True)["cpb"]


def train_wide(*arguments):
    with mock.patch("taxoscope.kernels.products.LARGE", 2**20):  # the emulator takes a minute over 2,048 features
        return train(*arguments)


def test_the_imagenet_recipe_gives_the_cpus_loss_and_gradient_at_its_own_size_on_tars(pretend_gpu, rank, tmp_path):
    timm_tars(tars := tmp_path / "tars", range(4), each=3, tested=1, size=(300, 240))
    settings = FEW | STEADY | {"train.precision": "fp32", "train.steps": 1, "train.batch_size": 2}
    rank(taxoscope.train, "imagenet100_tida", tars, tmp_path / "cpu", overrides=settings)
    assert pretend_gpu(train_wide, "imagenet100_tida", tars, tmp_path / "gpu", settings)[1] == 3 * (1 + 1)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-4)
    got, expected = (checkpoint_tensors(tmp_path / run, 1) for run in ("gpu", "cpu"))
    for name in ("prototypes", "backbone.network.conv1.weight", "backbone.network.layer4.2.bn3.weight"):
        gradient = expected[f"momentum.live.{name}"]
        assert np.linalg.norm(got[f"momentum.live.{name}"] - gradient) < 0.02 * np.linalg.norm(gradient)


def test_a_resume_in_bfloat16_repeats_every_bit_and_sweeps_make_no_streams(pretend_gpu, photos, tmp_path):
    run, settings = tmp_path / "run", FEW | {"model.backbone": "test_resnet", "method.sweep_every": 1}
    streams = pretend_gpu(train, "cifar100_tida", photos, run, settings)[2]
    unbroken = checkpoint_tensors(run, 4)
    shutil.rmtree(run / "checkpoints/step-4")
    (run / "results.json").unlink()
    assert pretend_gpu(train, "cifar100_tida", photos, run, settings)[2] == streams
    assert (launch(run)["from_step"], launch(run)["precision"]) == (2, "bf16")
    assert_same_bits(checkpoint_tensors(run, 4), unbroken)


def test_two_ranks_give_one_cpus_losses(build_driver, rank, digits, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": str(free.getsockname()[1])}
    settings = FEW | {"train.batch_size": 5, "split.per_class": 10}
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        ranks = [stack.enter_context(process(build_driver("driver"), place(n, 2) | port)) for n in range(2)]
        found = list(pool.map(lambda call: call(train, "digits_tida", digits, tmp_path / "gpu", settings), ranks))
    expected = rank(taxoscope.train, "digits_tida", digits, tmp_path / "cpu", overrides=settings)
    assert [(results["all"], replays) for results, replays, _ in found] == [(expected["all"], 15)] * 2
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)


def predict(run, photos, adapt):
    return {row["path"]: row for row in taxoscope.load(run).predict(photos, adapt=adapt)}


@pytest.mark.parametrize("finetune", [False, True])
def test_discover_and_predict(pretend_gpu, vit_folder, tmp_path, finetune):
    photos, run = tmp_path / "photos", tmp_path / "run"
    tints = unsorted_photos(photos)
    settings = small_discovery(vit_folder) | (TRAINED | {"method.finetune": True} if finetune else {})
    pretend_gpu(taxoscope.discover, photos, run, overrides=settings)
    found = categories({row["path"]: row for row in table(run / "assignments.csv")}, tints)
    assert sorted(found) == [["crane"], ["egret"], ["heron"], ["novel-001"], ["novel-002"]]
    assert launch(run)["device"] == "Pretend GPU"
    assert categories(pretend_gpu(predict, run, photos, adapt=finetune), tints) == found


def count(*arguments):
    return host.count(*arguments, pause=0.3)


@pytest.mark.parametrize(("recipe", "most"), [("imagenet100_tida", 600), ("cifar100_tida", 400)])
def test_a_step_asks_little_of_the_host_and_never_waits(pretend_gpu, recipe, most):
    counts = pretend_gpu(count, recipe)
    assert (counts["batch"], counts["replays"], counts["synchronisations"], counts["new_streams"]) == (256, 3, 0, 0)
    assert 100 < counts["operators"] <= most


def on_an_old_gpu(*arguments):
    from taxoscope.kernels import operators, runtime
    from taxoscope.trainer.device import rendering

    caches = (runtime.library, operators.choose, rendering.choose_renderer)
    try:
        for cache in caches:
            cache.cache_clear()
        with mock.patch("torch.backends.cudnn.version", return_value=91000):
            return train(*arguments, capability=(7, 0))
    finally:
        for cache in caches:
            cache.cache_clear()


@pytest.mark.skipif(int((torch.version.cuda or "0").partition(".")[0]) < 13, reason="needs an NVRTC without sm_70")
def test_a_gpu_without_bfloat16_or_the_kernels_trains_without_them(pretend_gpu, rank, photos, tmp_path):
    pretend_gpu(on_an_old_gpu, "digits_tida", photos, tmp_path / "gpu", FEW | {"train.precision": "bf16"})
    assert [launch(tmp_path / "gpu")[key] for key in ("device", "precision", "kernels")] == [
        "Pretend GPU",
        "fp32",
        "torch",
    ]
    rank(taxoscope.train, "digits_tida", photos, tmp_path / "cpu", overrides=FEW)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2e-3)


def in_little_memory(gigabytes, *arguments):
    from taxoscope.trainer.device.rendering import choose_renderer

    choose_renderer(torch.device("cuda", 0))  # the kernels' checks need arithmetic
    gc.collect()
    return train(*arguments, hollow=True, capacity=GPU.reserved() + int(gigabytes * GB))


def test_out_of_memory_names_a_batch_that_fits_and_graphs_keep_their_budget(pretend_gpu, photos, tmp_path):
    settings = FEW | {"model.backbone": "resnet10t", "train.steps": 1, "method.level_mlp": False}
    with pytest.raises(TaxoscopeError, match="The GPU is out of memory") as refusal:
        pretend_gpu(
            in_little_memory, 4, "imagenet100_tida", photos, tmp_path / "a", settings | {"train.batch_size": 256}
        )
    gpus, batch = map(int, re.findall(r"Use (\d+) GPUs .* train.batch_size=(\d+) or less", str(refusal.value))[0])
    assert refusal.value.status == 2 and gpus == -(-256 // batch)

    def replays(gigabytes, rows):
        run, sized = tmp_path / f"{gigabytes}-{rows}", settings | {"train.batch_size": rows}
        return pretend_gpu(in_little_memory, gigabytes, "imagenet100_tida", photos, run, sized)[1]

    assert replays(4, batch) == 2 and "CUDA graphs cannot be used (they would keep" in pretend_gpu.said
    assert replays(4, batch // 2) == 6
    with pytest.raises(TaxoscopeError, match="The GPU is out of memory"):
        replays(4, round(1.5 * batch))
