"""Batched operations against torchvision's, one image at a time."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from helpers import picture
from PIL import Image
from torchvision.transforms import v2

from taxoscope.data.loading.augment import colour, geometry
from taxoscope.data.loading.augment.views import Views
from taxoscope.data.loading.pixels import Squares
from taxoscope.data.randomness import SampleRng
from taxoscope.data.settings import AugmentSettings
from taxoscope.data.sources.images import Frame

BYTES = torch.randint(20, 220, (4, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
BYTES[3, :, :8] = 90  # grey pixels have no hue
IMAGES = BYTES / 255


def draw(view, pixels=BYTES, aspect=1.0, size=32, **settings):
    squares = Squares(pixels, np.full(len(pixels), aspect))
    return Views(AugmentSettings(**settings), size).draw(squares, (view,), [SampleRng.at(np.arange(len(pixels)), 0)])[0]


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        (colour.brightness, TF.adjust_brightness, [0.6, 1.0, 1.4, 0.1]),
        (colour.contrast, TF.adjust_contrast, [0.6, 1.0, 1.4, 0.1]),
        (colour.saturation, TF.adjust_saturation, [0.8, 1.0, 1.2, 0.1]),
        (colour.sharpness, TF.adjust_sharpness, [0.1, 0.5, 0.9, 1.0]),
        (colour.hue, TF.adjust_hue, [-0.1, 0.0, 0.45, 0.07]),
        (colour.solarise, TF.solarize, [0.1, 0.5, 0.7, 1.0]),
        (colour.blur, lambda x, sigma: TF.gaussian_blur(x, 13, sigma), [0.1, 0.7, 1.3, 2.0]),
        (colour.posterise, lambda x, bits: TF.posterize((x * 255).round().byte(), bits) / 255, [4, 5, 6, 7]),
        (colour.grey, lambda x: TF.rgb_to_grayscale(x, 3), None),
        (colour.autocontrast, TF.autocontrast, None),
        (colour.equalise, lambda x: TF.equalize((x * 255).round().byte()) / 255, None),
    ],
)
def test_colour(ours, theirs, values):
    got = ours(IMAGES, torch.tensor(values, dtype=torch.float32)) if values else ours(IMAGES)
    expected = [theirs(image, values[i]) if values else theirs(image) for i, image in enumerate(IMAGES)]
    torch.testing.assert_close(got, torch.stack(expected), atol=2e-4, rtol=0)


def test_rotation():
    degrees = np.array([-27.0, 3, 12, 90])
    got = geometry.warp(IMAGES, torch.tensor(geometry.rotation(np.radians(degrees)), dtype=torch.float32))
    expected = [TF.rotate(x, angle, v2.InterpolationMode.BILINEAR) for x, angle in zip(IMAGES, degrees, strict=True)]
    torch.testing.assert_close(got, torch.stack(expected), atol=1e-4, rtol=0)


def test_a_padded_crop_is_one_of_torchvisions_and_each_image_draws_its_own():
    padded = TF.pad(IMAGES[0], 4)
    crops = torch.stack([padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)])
    views = draw("weak", BYTES[:1].expand(400, -1, -1, -1), pad_crop=1)
    distance, which = torch.cdist(views.flatten(1).double(), torch.cat([crops, crops.flip(3)]).flatten(1).double()).min(
        1
    )
    assert distance.max() < 1e-3
    assert len(set((which % 81).tolist())) > 75 and 160 < (which >= 81).sum() < 240


@pytest.mark.parametrize("shape", [(300, 300), (300, 500), (100, 900)])
def test_resized_crops_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    height, width = shape
    boxes = [v2.RandomResizedCrop.get_params(torch.empty(1, *shape), (0.2, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    theirs = np.array(
        [[w / width, h / height, (2 * x + w) / width - 1, (2 * y + h) / height - 1] for y, x, h, w in boxes]
    )
    maps = geometry.resized_crop(np.full(4000, width / height), SampleRng.at(np.arange(4000), 0), 0.2)
    ours = maps.reshape(-1, 6)[:, [0, 4, 2, 5]]
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.02)


def test_the_centre_view_is_a_resize_and_a_crop(tmp_path):
    file = picture(tmp_path / "wide.png", 0, size=(96, 64))
    resized = TF.resize(Image.open(file), 32, v2.InterpolationMode.BICUBIC)
    expected = np.asarray(TF.center_crop(resized, 28)).astype(int)
    assert np.abs(Frame(28, 0.875, bicubic=True).cut(file.read_bytes()) - expected).max() <= 1


def test_the_whole_frame_is_stretched(tmp_path):
    file = picture(tmp_path / "wide.png", 0, size=(96, 64))
    frame = Views(AugmentSettings(whole_frame=True, centre_crop=0.875), 28).frame
    assert (frame.cut(file.read_bytes()) == np.asarray(TF.resize(Image.open(file), [28, 28]))).all()
    weak = draw("weak", aspect=2.0, whole_frame=True, shift_only=True, flip=0)
    torch.testing.assert_close(weak, IMAGES, atol=1e-4, rtol=0)


def test_the_whole_frame_renames_a_cache():
    usual, whole = (Views(AugmentSettings(whole_frame=whole), 28) for whole in (False, True))
    assert repr(usual.frame) != repr(whole.frame)
    assert repr(whole) != repr(usual)


def test_probabilities_and_the_cutout():
    many = BYTES[:1].expand(600, -1, -1, -1)
    views = draw("weak", many, grey=0.2)
    assert 90 < (views[:, 0] == views[:, 1]).flatten(1).all(1).sum() < 150
    cut = (draw("strong", many, size=48, strong_operations=0) == 127 / 255).all(1).flatten(1).sum(1)
    assert cut.max() == 24 * 24 and cut.min() >= 12 * 12
    changed = (draw("strong", many, cutout=0) - draw("strong", many, cutout=0, strong_operations=0)).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(1 - (15 / 28) ** 2, abs=0.06)
