"""A trunk cache gives the trunk's output whatever happens to its files, and stops when it is told to."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import photo_folder

import taxoscope
from taxoscope.data.loading.augment.views import Views
from taxoscope.data.loading.loader import Loader
from taxoscope.data.randomness import SampleRng
from taxoscope.data.settings import AugmentSettings
from taxoscope.data.shards import Shards
from taxoscope.errors import Stopped
from taxoscope.kernels.collectives import Ranks
from taxoscope.methods.backbones.building import build_backbone
from taxoscope.methods.settings import ModelSettings
from taxoscope.trainer.inputs import fill_together
from taxoscope.trainer.ranks.group import Group
from taxoscope.trainer.trunk_cache import TrunkCache

IDS, CPU = np.arange(40), torch.device("cpu")


@pytest.fixture
def loader(once, tmp_path, monkeypatch):
    def pack(folder):
        taxoscope.pack(photo_folder(folder / "in", test=0, size=(32, 32)), folder / "data")

    monkeypatch.setenv("TAXOSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Loader, "chunk_size", 16)
    shards = Shards(str(once("trunk_cache", pack) / "data"))
    return Loader(shards, None, Views(AugmentSettings(), 32), 32, 0, CPU, 0, 1, 1)


def counting_backbone(blocks):
    """Return a backbone whose `images` counts those that its network has seen, except for blank probes."""

    def count(_, inputs):
        backbone.images += len(inputs[0]) if inputs[0].diff().any() else 0

    torch.manual_seed(0)
    backbone = build_backbone(ModelSettings(backbone="test_vit", image_size=32)).cut(blocks).eval()
    backbone.images = 0
    backbone.network.register_forward_pre_hook(count)
    return backbone


def scanned(loader, cache, ids, views):
    return torch.cat([drawn for _, drawn in replace(loader, cached=cache).scan(ids, views, "test", 64)], dim=1).float()


@torch.no_grad()
def uncached(loader, backbone, ids, view):
    rng, images = SampleRng.at(loader.shards.index["digest"][ids], "fixed view", view), loader.images()
    return backbone.trunk(images.draw(images.fetch(ids, ("weak" if view else "centre",), [rng]))[0])


@pytest.mark.parametrize("fault", ["none", "deleted", "damaged", "full"])
def test_outputs_that_are_lost_in_a_run_are_computed_again(loader, tmp_path, monkeypatch, fault):
    backbone, ids = counting_backbone(blocks=1), np.array([7, 3, 7, *range(10, 40)])
    expected = torch.stack([uncached(loader, backbone, ids, view) for view in (0, 1)])
    cache = TrunkCache(loader, backbone, 2)
    if fault == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=0))
    cache.fill([(IDS, 2)])
    for file in cache.folder.iterdir() if fault == "damaged" else ():
        file.write_bytes(file.read_bytes()[:-20_000] + bytes(20_000))
    if fault == "deleted":
        shutil.rmtree(tmp_path / "cache")
    for repeat in range(3):
        backbone.images = 0
        centre, *weak = scanned(loader, cache, ids, ("centre", "weak", "weak"))
        torch.testing.assert_close(centre, expected[0], atol=1e-3, rtol=2e-3)
        torch.testing.assert_close(sum(weak), expected.sum(dim=0), atol=5e-3, rtol=2e-3)
        if repeat == 0:
            assert bool(backbone.images) == (fault != "none")
    assert backbone.images == 0


def test_features_that_were_never_filled_are_computed_once(loader):
    backbone = counting_backbone(blocks=0)
    expected = uncached(loader, backbone, IDS, 0)
    cache = TrunkCache(loader, backbone, 1)
    backbone.images = 0
    cache.fill([(IDS[:10], 1)])
    for _ in range(2):
        torch.testing.assert_close(scanned(loader, cache, IDS, ("centre",))[0], expected, atol=1e-3, rtol=2e-3)
    assert backbone.images == 40


def test_a_stop_is_obeyed_after_one_chunk_which_is_kept(loader):
    backbone, needs = counting_backbone(blocks=0), [(IDS, 1)]
    with pytest.raises(Stopped):
        fill_together(TrunkCache(loader, backbone, 1), needs, Group(Ranks(), CPU), lambda: backbone.images > 0)
    assert backbone.images == 16 and TrunkCache(loader, backbone, 1).require_room(needs) == 24
