"""Junk frames and copies, on crops of scikit-learn's two sample photos."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from sklearn.datasets import load_digits, load_sample_images

from taxoscope.data.duplicates import counted_copies
from taxoscope.data.inspection import inspect_image
from taxoscope.data.quality import limits_for, verdicts
from taxoscope.data.sources.images import standardise

TEMPLE, FLOWER = (Image.fromarray(photo) for photo in load_sample_images().images)
PHOTO = TEMPLE.crop((40, 100, 340, 330))
VALUES = np.asarray(PHOTO, float)
GRAIN = np.random.default_rng(0).normal(size=VALUES.shape)


def file(image, kind="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image.clip(0, 255).astype(np.uint8))
    image.save(out := io.BytesIO(), kind, compress_level=0, **options)
    return standardise(out.getvalue, 512)[0]


def records(images):
    return np.stack([inspect_image(image if isinstance(image, bytes) else file(image)) for image in images])


def judged(*images, limits=None):
    return verdicts(records(images)["measures"], limits)


def copies(images, ranks=None):
    return counted_copies(records(images)["signature"], range(len(images)) if ranks is None else ranks).tolist()


def with_patch(background, place=(140, 100), side=20):
    image = background.copy()
    image.paste(FLOWER.crop((230, 140, 400, 310)).resize((side, side)), place)
    return image


def test_each_kind_of_junk_is_named():
    barred = Image.fromarray((6 + 3 * GRAIN).clip(0).astype(np.uint8))
    ImageDraw.Draw(barred).rectangle((0, 215, 300, 230), "white")
    vignette = 160 - 50 * np.add.outer(np.linspace(-1, 1, 230) ** 2, np.linspace(-1, 1, 300) ** 2)[..., None]
    shaken = np.mean([np.asarray(TEMPLE.crop((40 + t, 100 + t, 340 + t, 330 + t))) for t in range(16)], axis=0)
    blurred = np.asarray(PHOTO.filter(ImageFilter.GaussianBlur(4.5))) + 3 * GRAIN
    assert (
        judged(file(vignette + 6 * GRAIN, "JPEG"), 128 + 60 * GRAIN, Image.new("RGB", (1, 1), "teal")) == ["blank"] * 3
    )
    assert judged(barred, VALUES * 0.06) == ["black"] * 2
    assert judged(VALUES * 8, 230 + VALUES / 10) == ["blown-out"] * 2
    assert judged(file(blurred, "JPEG", quality=50), shaken) == ["blurred"] * 2


def test_a_small_sharp_subject_makes_a_frame_good():
    plain = [Image.new("RGB", PHOTO.size, colour) for colour in ("white", "black", "skyblue")]
    backgrounds = [*plain, PHOTO.filter(ImageFilter.GaussianBlur(9))]
    ImageDraw.Draw(drawing := plain[0].copy()).ellipse((60, 50, 240, 180), outline="black", width=2)
    assert all(judged(*backgrounds))
    assert judged(PHOTO, PHOTO.resize((32, 32)), drawing, *map(with_patch, backgrounds)) == [""] * 7


@pytest.mark.parametrize(
    ("nature", "junk"),
    [
        (lambda image: image.resize((24, 24)).resize((128, 128)), PHOTO.filter(ImageFilter.GaussianBlur(25))),
        (lambda image: np.asarray(image) * 0.1, VALUES * 0.01),
    ],
    ids=["soft", "dark"],
)
def test_limits_follow_the_collection_though_half_is_junk(nature, junk):
    good = [nature(TEMPLE.crop((10 * n, 120, 10 * n + 128, 248))) for n in range(4, 24)]
    measures = records([*good, junk])["measures"]
    assert all(verdicts(measures))
    limits = json.loads(json.dumps(limits_for(measures.repeat([1] * 20 + [20]))))
    assert list(map(bool, verdicts(measures, limits))) == [False] * 20 + [True]
    swamped = measures.repeat([1] * 20 + [200])
    assert list(map(bool, verdicts(measures, limits_for(swamped, np.arange(220) < 20)))) == [False] * 20 + [True]


def test_the_preferred_copy_is_counted_in_any_order():
    images = [
        *(file(PHOTO), file(PHOTO), file(PHOTO, "JPEG", quality=30), file(PHOTO, "WEBP", quality=40)),
        *(file(PHOTO.resize((75, 58))), file(PHOTO.resize((900, 690)), "JPEG")),
        *(file(FLOWER, "JPEG"), file(PHOTO.convert("L"))),
    ]
    ranks = [5, 4, 0, 3, 2, 1, 6, 7]
    assert copies(images, ranks) == [2, 2, -1, 2, 2, 2, -1, -1]
    assert copies(images[::-1], ranks[::-1]) == [-1, -1, 5, 5, 5, -1, 5, 5]
    assert counted_copies(records(images)["signature"][:0], []).tolist() == []


def test_frames_of_a_fixed_camera_stay_apart_and_keep_their_own_copies():
    frames = [with_patch(PHOTO, (30 * x, 40 * y), 16) for x in range(9) for y in range(5)]
    files = [file(frame, "JPEG", quality=quality) for quality in (90, 50) for frame in frames]
    assert copies(files) == [-1] * 45 + list(range(45))


def test_two_exposures_of_an_empty_scene_are_no_copies_but_a_resave_is():
    frames = [file(VALUES + 0.7 * n + 3 * np.roll(GRAIN, n, axis=0), "JPEG", quality=85) for n in range(2)]
    assert copies([*frames, file(Image.open(io.BytesIO(frames[1])), "JPEG", quality=85)]) == [-1, -1, 1]


def test_a_copy_has_its_proportions():
    assert copies([PHOTO.resize(size) for size in [(60, 46), (47, 36), (52, 46)]]) == [-1, 0, -1]


def test_digits_stay_apart():
    digits = load_digits()
    assert set(copies(list(digits.images[digits.target == 1] * 16))) == {-1}


def test_a_slow_sequence_does_not_chain():
    counted = np.array(copies([VALUES[:150, :150] * 0.6 + step for step in range(70)]))
    joined = np.flatnonzero(counted >= 0)
    assert len(joined) > 20 and (counted[counted[joined]] == -1).all()
    assert np.abs(joined - counted[joined]).max() <= 3


def test_thousands_of_resaves_count_once():
    signatures = records([VALUES * 0.9])["signature"].repeat(3000)
    signatures["luma"] += np.random.default_rng(0).integers(0, 2, signatures["luma"].shape, np.uint8)
    signatures["digest"] = np.arange(3000)
    assert counted_copies(signatures, -np.arange(3000)).tolist() == [2999] * 2999 + [-1]
