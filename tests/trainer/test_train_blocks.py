"""Whole runs with `model.train_blocks`, on backbones that are no plain ViT."""

import numpy as np
import pytest
from helpers import photo_folder, small_discovery, unsorted_photos
from safetensors.numpy import load_file

import taxoscope
from taxoscope import TaxoscopeError

SHORT = {"model.image_size": 32, "train.steps": 3, "train.batch_size": 8, "train.precision": "fp32"}
SHORT |= {"split.known_classes": 2, "train.weight_decay": 0, "tracking.enabled": False}
DINOV3 = "vit_small_patch16_dinov3", {"embed_dim": 32, "depth": 3, "num_heads": 2}
SIGLIP = "vit_base_patch16_siglip_224", {"embed_dim": 32, "depth": 3, "num_heads": 2, "img_size": 32}
RESNET = "test_resnet", {}


def save_network(folder, name, options):
    """Stand in for a pretrained network. No two of its tensors are alike, so each can be told by its values."""
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **options)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
    timm.models.save_for_hf(network, folder, model_args=options, safe_serialization=True)
    return str(folder)


def changed(folder, run):
    """Return the blocks of the pretrained network that have a tensor which the run's model no longer holds."""
    kept = {tensor.tobytes() for tensor in load_file(run / "model.safetensors").values()}
    names = [name for name, tensor in load_file(f"{folder}/model.safetensors").items() if tensor.tobytes() not in kept]
    statistics = {"statistics" for name in names if "running_" in name}
    return statistics | {".".join(name.split(".")[: 1 + name.startswith("blocks.")]) for name in names}


def onnx_and_torch(run):
    import onnxruntime
    import torch

    from taxoscope.inference.export import export
    from taxoscope.inference.stored import load_model

    export(run / "model.safetensors", run / "model.onnx")
    images = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    (got,) = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"images": images.numpy()})
    return got, (10 * load_model(run / "model.safetensors")[0](images)["target"]).softmax(dim=1).detach().numpy()


@pytest.fixture
def data(tmp_path):
    (tmp_path / "tree.csv").write_text("parent,child\nx,class00\ny,class01\nx,class02\ny,class03\n")
    photos = photo_folder(tmp_path / "in", train=6, test=2, size=(32, 32))
    return taxoscope.pack(photos, tmp_path / "data", taxonomy=tmp_path / "tree.csv")


@pytest.mark.parametrize(
    ("recipe", "network", "settings", "learning"),
    [
        ("cifar100_hier_taxogcd", DINOV3, {"model.train_blocks": 2, "method.cache_views": 2}, "blocks.1 blocks.2"),
        ("cifar100_taxoscope", SIGLIP, {}, "blocks.2"),
        ("cifar100_gcd_tida", RESNET, {"method.cache_views": 2}, "layer4"),
        ("cifar100_simgcd", RESNET, {"model.train_blocks": "all"}, "conv1 bn1 layer1 layer2 layer3 layer4"),
    ],
)
def test_only_the_last_blocks_learn_and_the_model_is_stored(rank, data, tmp_path, recipe, network, settings, learning):
    folder, run = save_network(tmp_path / "network", *network), tmp_path / "run"
    results = rank(taxoscope.train, recipe, data, run, overrides=SHORT | {"model.backbone": folder} | settings)
    said = rank.said
    assert changed(folder, run) == set(learning.split()) and "weights learn" in said
    assert rank(taxoscope.evaluate, run)["all"] == results["all"]
    if network is DINOV3:
        weights = load_file(f"{folder}/model.safetensors")
        own = sum(tensor.size for name, tensor in weights.items() if name.startswith(tuple(learning.split())))
        assert rank(taxoscope.evaluate, run, adapt=True)["adaptation"] == "per_batch"
        assert f"{own:,} of the backbone's {sum(tensor.size for tensor in weights.values()):,}" in said
    if "all" not in settings.values():
        np.testing.assert_allclose(*rank(onnx_and_torch, run), atol=1e-4)


def test_discover_fine_tunes_a_convnet_and_refuses_blocks_that_would_not_learn(rank, tmp_path):
    folder = save_network(tmp_path / "network", *RESNET)
    unsorted_photos(tmp_path / "photos", labelled=3, unlabelled=5)
    settings = small_discovery(folder) | {"model.train_blocks": 2}
    with pytest.raises(TaxoscopeError, match="Set method.finetune=true"):
        rank(taxoscope.discover, tmp_path / "photos", tmp_path / "frozen", overrides=settings)
    settings |= {"method.finetune": True, "train.steps": 3, "train.batch_size": 8}
    rank(taxoscope.discover, tmp_path / "photos", tmp_path / "run", overrides=settings)
    assert changed(folder, tmp_path / "run") == {"layer3", "layer4"}
