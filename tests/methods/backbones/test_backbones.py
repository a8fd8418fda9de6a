import json
import shlex
import socket

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from taxoscope import TaxoscopeError
from taxoscope.methods.backbones import pretrained
from taxoscope.methods.backbones.building import Backbone, build_backbone
from taxoscope.methods.settings import ModelSettings


@pytest.mark.parametrize(("stem", "kernel", "side"), [("3x3", 3, 32), ("3x3_pooled", 3, 16), ("standard", 7, 8)])
def test_resnet_stems(stem, kernel, side):
    network = build_backbone(ModelSettings(backbone="resnet18", image_size=32, stem=stem)).network
    assert network.conv1.kernel_size == (kernel, kernel)
    assert network.maxpool(network.conv1(torch.zeros(1, 3, 32, 32))).shape[-1] == side


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_folder_gives_timms_features_and_needs_no_folder_later(tmp_path, name):
    original = timm.create_model(name).eval()
    timm.models.save_for_hf(original, tmp_path, safe_serialization=True)
    backbone = build_backbone(ModelSettings(backbone=str(tmp_path), image_size=160, stem="3x3")).eval()
    images = torch.rand(2, 3, 160, 160)
    expected = original.forward_head(original.forward_features((images - 0.5) / 0.5), pre_logits=True)
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)
    again = Backbone(backbone.architecture).eval()
    again.load_state_dict(backbone.state_dict())
    assert torch.equal(again(images), backbone(images))
    smaller = build_backbone(ModelSettings(backbone=str(tmp_path), image_size=32)).eval()
    assert smaller(images[:, :, :32, :32]).shape == expected.shape


def test_a_dinov2_folder_in_transformers_layout(tmp_path):
    torch.manual_seed(0)
    w = {
        "embeddings.cls_token": torch.randn(1, 1, 8),
        "embeddings.mask_token": torch.randn(1, 8),
        "embeddings.position_embeddings": torch.randn(1, 5, 8),
    }
    shapes = {"embeddings.patch_embeddings.projection": (8, 3, 4, 4), "layernorm": (8,)}
    block = "encoder.layer.0."
    shapes |= {block + "norm1": (8,), block + "norm2": (8,), block + "mlp.fc1": (32, 8), block + "mlp.fc2": (8, 32)}
    shapes |= {
        f"{block}attention.{part}": (8, 8)
        for part in ("attention.query", "attention.key", "attention.value", "output.dense")
    }
    for name, shape in shapes.items():
        w |= {f"{name}.weight": torch.randn(shape) / 3, f"{name}.bias": torch.randn(shape[0])}
    w |= {f"{block}layer_scale{n}.lambda1": torch.randn(8) for n in (1, 2)}
    save_file(w, tmp_path / "model.safetensors")
    config = {"model_type": "dinov2", "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 1, "layerscale_value": 1.0}))
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')

    def linear(x, name):
        return F.linear(x, w[f"{block}{name}.weight"], w[f"{block}{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, (8,), w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)

    image = torch.rand(1, 3, 8, 8)
    x = F.conv2d(image, *(w[f"embeddings.patch_embeddings.projection.{p}"] for p in ("weight", "bias")), stride=4)
    x = (torch.cat([w["embeddings.cls_token"], x.flatten(2).mT], 1) + w["embeddings.position_embeddings"])[0]
    q, k, v = (linear(norm(x, block + "norm1"), f"attention.attention.{part}") for part in ("query", "key", "value"))
    x = x + w[block + "layer_scale1.lambda1"] * linear((q @ k.T / 8**0.5).softmax(1) @ v, "attention.output.dense")
    x = x + w[block + "layer_scale2.lambda1"] * linear(F.gelu(linear(norm(x, block + "norm2"), "mlp.fc1")), "mlp.fc2")
    backbone = build_backbone(ModelSettings(backbone=str(tmp_path), image_size=8))
    torch.testing.assert_close(backbone(image), norm(x, "layernorm")[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet19"}, "Did you mean resnet1"),
        ({"backbone": "/no/such/folder"}, "not a folder"),
        ({"backbone": "resnet18.no_such_tag"}, "not a folder"),
        ({"backbone": "test_vit", "image_size": 8}, "model.image_size=8"),
    ],
)
def test_a_wrong_backbone_is_explained(settings, message):
    with pytest.raises(TaxoscopeError, match=message):
        build_backbone(ModelSettings(**settings))


def test_one_image_a_rank_is_explained_where_batch_norm_cannot_take_it():
    with pytest.raises(TaxoscopeError, match="Raise train.batch_size"):
        build_backbone(ModelSettings(backbone="test_resnet", image_size=32)).passes([torch.rand(1, 3, 32, 32)])


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """A hub that accepts connections and never answers. Returns the cached snapshot of lab/vit, still empty."""
    (tmp_path / "models--lab--vit/refs").mkdir(parents=True)
    (tmp_path / "models--lab--vit/refs/main").write_text("a" * 40)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name, value in {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pretrained, "HUB_SECONDS", 0.2)
        yield tmp_path / "models--lab--vit/snapshots" / ("a" * 40)


def test_a_hub_that_never_answers_is_given_up_unless_the_model_is_cached(silent_hub):
    def refused():
        with pytest.raises(TaxoscopeError, match="hf download lab/vit --local-dir"):
            pretrained.find("lab/vit")

    refused()
    timm.models.save_for_hf(timm.create_model("test_vit"), silent_hub, safe_serialization=True)
    assert pretrained.find("lab/vit").name == "test_vit"
    (silent_hub / "config.json").unlink()  # as a broken download leaves it
    refused()


def test_a_mirror_needs_only_a_models_record_and_its_files(silent_hub, saved, monkeypatch):
    names, asked = ["model.safetensors", "pytorch_model.bin", "config.json"], []
    record = huggingface_hub.ModelInfo(id="lab/vit", siblings=[{"rfilename": name} for name in names])
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: record)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: asked.append(name) or saved[0] / name)
    assert pretrained.find("lab/vit").name == "test_vit" and asked == ["config.json", "model.safetensors"]


def test_an_open_clip_model_gives_the_features_of_its_timm_tower(silent_hub):
    tower = timm.create_model("test_vit3", num_classes=0, global_pool="map").eval()
    weights = {f"visual.trunk.{name}": tensor for name, tensor in tower.state_dict().items()}
    silent_hub.mkdir(parents=True)
    save_file(weights | {"text.blocks.0.weight": torch.ones(2)}, silent_hub / "open_clip_model.safetensors")
    config = {"model_cfg": {"vision_cfg": {"timm_model_name": "test_vit3", "timm_pool": "map"}}}
    config["preprocess_cfg"] = {"mean": [0.25] * 3, "std": [0.5] * 3}
    (silent_hub / "open_clip_config.json").write_text(json.dumps(config))
    images = torch.rand(2, 3, 160, 160)
    for place in ("lab/vit", silent_hub):
        torch.testing.assert_close(loaded(place).eval()(images), tower((images - 0.25) / 0.5), atol=1e-4, rtol=1e-4)


def test_a_timm_name_chooses_the_network_where_two_share_their_weights(silent_hub):
    silent_hub.mkdir(parents=True)
    save_file({"visual.class_embedding": torch.ones(1)}, silent_hub / "open_clip_model.safetensors")
    (silent_hub / "config.json").write_text('{"architecture": "vit_base_patch16_clip_224"}')
    silent_hub.parents[1].rename(silent_hub.parents[2] / "models--timm--vit_base_patch16_clip_224.openai")
    assert pretrained.find("timm/vit_base_patch16_clip_224.openai").name == "vit_base_patch16_clip_224"
    assert pretrained.find("vit_base_patch16_clip_quickgelu_224.openai").name == "vit_base_patch16_clip_quickgelu_224"


def test_weights_that_timm_cached_need_no_hub(silent_hub):
    original = timm.create_model("test_vit.r160_in1k")
    timm.models.save_for_hf(original, silent_hub, safe_serialization=True)
    (silent_hub / "config.json").unlink()
    silent_hub.parents[1].rename(silent_hub.parents[2] / "models--timm--test_vit.r160_in1k")
    for name in ("test_vit.r160_in1k", "timm/test_vit.r160_in1k"):
        backbone = build_backbone(ModelSettings(backbone=name, image_size=160))
        assert torch.equal(backbone.network.pos_embed, original.pos_embed) and backbone.architecture.mean == (0.5,) * 3


@pytest.fixture
def saved(tmp_path):
    """A folder of timm's, and its weights."""
    original = timm.create_model("test_vit")
    timm.models.save_for_hf(original, tmp_path, safe_serialization=True)
    return tmp_path, original.state_dict()


def loaded(place):
    return build_backbone(ModelSettings(backbone=str(place), image_size=160))


@pytest.mark.parametrize("kind", ["module.", "model.backbone.", "flat", "bare", "file", "renamed"])
def test_every_tensor_is_loaded_however_the_model_was_saved(saved, kind):
    (folder, weights), place = saved, saved[0]
    config = json.loads((folder / "config.json").read_text())
    if kind.endswith("."):
        wrapped = {kind + name: tensor for name, tensor in weights.items()} | {"loss.weight": torch.ones(1)}
        save_file(wrapped, folder / "model.safetensors")
    elif kind in ("flat", "bare"):
        rest = config["pretrained_cfg"] | {"labels": ["a"], "num_features": 64} if kind == "flat" else {}
        (folder / "config.json").write_text(json.dumps({"architecture": "test_vit", **rest}))
    else:
        file = (folder / "model.safetensors").rename(folder / "best.safetensors")
        place = file if kind == "file" else folder
    backbone = loaded(place)
    body = {name: tensor for name, tensor in weights.items() if not name.startswith("head.")}
    torch.testing.assert_close(backbone.network.state_dict(), body, atol=0, rtol=0)
    assert backbone.architecture.mean[0] == (0.485 if kind == "bare" else 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "blocks.5.mlp.fc2.bias"}, "lacks 1 of .*blocks.5.mlp.fc2.bias"),
        (lambda w: {k: v for k, v in w.items() if k != "cls_token"}, "lacks 1 of .*cls_token"),
        (lambda w: {k.replace(".", "_"): v for k, v in w.items()}, r"lacks \d+ of .*blocks_0"),
        (
            lambda w: {p + k: v.clone() for k, v in w.items() for p in ("a.", "b.")},
            "several networks, under 'a.', 'b.'",
        ),
        (lambda w: w | {"blocks.0.ls1.gamma": torch.ones(64)}, "has layers that a test_vit lacks"),
        (lambda w: w | {"norm.bias": torch.ones(3)}, "do not fit a test_vit: size mismatch for norm.bias"),
    ],
)
def test_weights_that_do_not_cover_the_network_are_refused(saved, change, message):
    save_file(change(saved[1]), saved[0] / "model.safetensors")
    with pytest.raises(TaxoscopeError, match=message):
        loaded(saved[0])


def test_pickled_weights_get_a_remedy_that_works(saved, monkeypatch):
    folder, weights = saved
    (folder / "model.safetensors").unlink()
    torch.save({"state_dict": weights}, folder / "it's mine.pth")
    with pytest.raises(TaxoscopeError, match="pickled weights") as refusal:
        loaded(folder)
    _, _, code, *files = shlex.split(str(refusal.value).splitlines()[-1])
    monkeypatch.setattr("sys.argv", ["-c", *files])
    exec(code, {})
    assert torch.equal(loaded(folder).network.pos_embed, weights["pos_embed"])
    (folder / "config.json").unlink()
    with pytest.raises(TaxoscopeError, match="no config.json in its folder"):
        loaded(folder)
