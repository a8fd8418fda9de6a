"""A backbone that is cut into a trunk and a tail gives the features and gradients of timm's whole network."""

import copy

import pytest
import torch

from taxoscope import TaxoscopeError
from taxoscope.methods.backbones.building import Architecture, Backbone, tail_blocks
from taxoscope.methods.backbones.tail import ClassTokenTail
from taxoscope.methods.settings import ModelSettings

SMALL = {"embed_dim": 32, "depth": 3, "num_heads": 2}
NETWORKS = {  # Each has timm's name, options that make it small, and the last two blocks.
    "vit": ("vit_small_patch16_224", SMALL, "blocks.1 blocks.2"),
    "registers": ("vit_small_patch14_reg4_dinov2", SMALL | {"patch_size": 16}, "blocks.1 blocks.2"),
    "clip": ("vit_base_patch16_clip_quickgelu_224", SMALL, "blocks.1 blocks.2"),
    "qk_norm": ("vit_small_patch16_224", SMALL | {"qk_norm": True}, "blocks.1 blocks.2"),
    "siglip": ("vit_base_patch16_siglip_224", SMALL, "blocks.1 blocks.2"),
    "distilled": ("deit_tiny_distilled_patch16_224", SMALL, "blocks.1 blocks.2"),
    "dinov3": ("vit_small_patch16_dinov3", SMALL, "blocks.1 blocks.2"),
    "eva02": ("eva02_tiny_patch14_224", SMALL | {"patch_size": 16}, "blocks.1 blocks.2"),
    "mixed_rope": ("vit_small_patch16_rope_mixed_224", SMALL, "blocks.1 blocks.2"),
    "beit": ("beit_base_patch16_224", SMALL | {"use_shared_rel_pos_bias": True}, "blocks.1 blocks.2"),
    "swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": (1, 1, 1, 1)}, "layers.2 layers.3"),
    "resnet": ("test_resnet", {}, "layer3 layer4"),
    "convnext": ("test_convnext", {}, "stages.2 stages.3"),
    "efficientnet": ("test_efficientnet", {}, "blocks.3 blocks.4"),
    "regnet": ("regnetx_002", {}, "s3 s4"),
}


def whole(kind, seed=0):
    torch.manual_seed(seed)
    name, options, _ = NETWORKS[kind]
    statistics = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    backbone = Backbone(Architecture(name=name, options=options, image_size=64, stem="standard", **statistics)).double()
    for parameter in backbone.parameters():  # Ones and zeros would hide a mistake.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return backbone.eval()


def learning(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_features_and_the_last_blocks_gradients_are_timms(kind, blocks):
    network, backbone = whole(kind).network, whole(kind).cut(blocks).train()
    images = torch.rand(3, 3, 64, 64).double()
    got, expected = backbone(images), network(images)
    torch.testing.assert_close(got, expected)
    last = [p for name in NETWORKS[kind][2].split()[-blocks:] for p in network.get_submodule(name).parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(got.sin().sum(), learning(backbone)), torch.autograd.grad(expected.sin().sum(), last)
    )
    assert isinstance(backbone.tail, ClassTokenTail) == (kind in ("vit", "registers", "clip"))
    cached = backbone.trunk(images).half()
    assert (backbone.passes([cached[:1], cached[1:]]) - expected).norm() < 2e-3 * expected.norm()

    stored = whole(kind, seed=1).cut(blocks)
    stored.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(stored(images), expected)


@pytest.mark.parametrize("kind", ["vit", "dinov3", "resnet"])
def test_views_of_another_side_pass_through_a_cut_backbone(kind):
    views = [torch.rand(2, 3, side, side).double() for side in (64, 32)]
    torch.testing.assert_close(whole(kind).cut(2).passes(views), whole(kind).passes(views))


def test_batch_norm_keeps_its_statistics_while_the_tail_learns():
    backbone = whole("resnet").cut(1).train()
    before = copy.deepcopy(dict(backbone.named_buffers()))
    backbone.passes([torch.rand(4, 3, 64, 64).double()]).sum().backward()
    torch.testing.assert_close(dict(backbone.named_buffers()), before, atol=0, rtol=0)


def test_a_cached_step_normalises_no_tokens(monkeypatch):
    backbone, shapes, layer_norm = whole("vit").cut(1), [], torch.nn.functional.layer_norm
    cached = backbone.trunk(torch.rand(2, 3, 64, 64).double())
    monkeypatch.setattr(
        torch.nn.functional, "layer_norm", lambda x, *a, **k: shapes.append(x.shape) or layer_norm(x, *a, **k)
    )
    backbone(cached)
    assert set(shapes) == {(2, 32)}


def test_mixed_tokens_are_normalised_again():
    backbone = whole("vit").cut(1)
    first, second = backbone.trunk(torch.rand(2, 3, 64, 64).double())[:, None]
    mean = (first + second) / 2
    mixed = backbone.tail.after_mixup(mean)
    torch.testing.assert_close(mixed[:, 0], mean[:, 0])
    torch.testing.assert_close(mixed[:, 1:].std(dim=2, correction=0), torch.ones(1, 17).double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["vit", "dinov3", "siglip", "convnext"])
def test_bfloat16_reaches_the_tail_and_stays_near_float32(kind):
    backbone, images = whole(kind).float().cut(2), torch.rand(2, 3, 64, 64)
    tokens, expected = backbone.trunk(images), backbone(images)
    backbone.mixed_precision = True
    assert 0 < (backbone(tokens) - expected).norm() < 0.05 * expected.norm()
    assert backbone(images).dtype == torch.float32


def test_a_cut_that_is_too_deep_or_changes_the_features_is_refused():
    with pytest.raises(TaxoscopeError, match="train_blocks=4 is more than the 3 blocks"):
        whole("vit").cut(4)
    odd = whole("resnet")
    odd.network.register_forward_hook(lambda _, __, output: 1 / (1 + output))
    with pytest.raises(TaxoscopeError, match="cannot be run apart.*train_blocks=all"):
        odd.cut(1)


@pytest.mark.parametrize(
    ("backbone", "given", "blocks"),
    [("resnet18", None, 0), ("resnet18", 2, 2), ("resnet18.a1_in1k", None, 1), ("resnet18.a1_in1k", "all", 0)],
)
def test_by_default_a_pretrained_network_trains_one_block_and_another_trains_whole(backbone, given, blocks):
    assert tail_blocks(ModelSettings(backbone=backbone, train_blocks=given)) == blocks
