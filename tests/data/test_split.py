import hashlib
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT, photo_folder, picture

import taxoscope
from taxoscope import TaxoscopeError
from taxoscope.data.settings import SplitSettings
from taxoscope.data.shards import Shards
from taxoscope.data.split import draw_split


def split_of(folder, **settings):
    out = folder.with_name(folder.name + "-shards")
    return draw_split(Shards(str(out if out.exists() else taxoscope.pack(folder, out))), SplitSettings(**settings))


def test_ossl_labels_a_share_of_each_known_class_rounded_up(tmp_path):
    split = split_of(photo_folder(tmp_path / "in", classes=5, train=11))
    pools = split.pools
    assert pools.known == ("class00", "class01", "class02")
    assert Counter(pools.labels[pools.labelled].tolist()) == {0: 2, 1: 2, 2: 2}
    assert sorted([*pools.labelled, *pools.unlabelled]) == list(range(55))
    assert (np.delete(pools.labels, pools.labelled) == -1).all()
    assert split.scored.tolist() == list(range(55, 70))


def test_gcd_labels_half_of_the_pooled_known_images_and_scores_the_rest(tmp_path):
    folder = photo_folder(tmp_path / "in", train=11)
    split = split_of(folder, protocol="gcd", known_classes="class03,class01", label_fraction=0.5)
    assert split.classes == ("class01", "class03", "class00", "class02")
    assert len(split.pools.labelled) == 11
    assert np.array_equal(split.scored, split.pools.unlabelled)
    assert np.bincount(split.truth)[2:].tolist() == [11, 11]


def test_the_test_images_may_be_the_unlabelled_pool(tmp_path):
    folder = photo_folder(tmp_path / "in", classes=4, train=10, test=3)
    split = split_of(folder, protocol="taxogcd", known_classes=2, label_fraction=1, unlabelled="test")
    pools = split.pools
    assert Counter(pools.labels[pools.labelled].tolist()) == {0: 10, 1: 10}
    assert pools.unlabelled.tolist() == split.scored.tolist() == list(range(40, 52))
    assert (np.delete(pools.labels, pools.labelled) == -1).all()
    with pytest.raises(TaxoscopeError, match="a protocol that scores test images"):
        split_of(folder, protocol="gcd", unlabelled="test")


def test_the_hash_follows_the_split_and_not_its_location(tmp_path):
    first, copy = photo_folder(tmp_path / "a"), photo_folder(tmp_path / "b")
    assert split_of(first).hash == split_of(copy).hash
    picture(photo_folder(tmp_path / "c") / "train/class00/0.png", seed=99)
    others = [split_of(first, seed=1), split_of(first, protocol="gcd"), split_of(tmp_path / "c")]
    assert len({split.hash for split in [split_of(first), *others]}) == 4


def test_without_a_test_split_images_are_held_out(tmp_path):
    split = split_of(photo_folder(tmp_path / "in", train=50, test=0))
    assert split.scored_on == "held-out training images" and 25 < len(split.scored) < 55
    assert sorted([*split.pools.labelled, *split.pools.unlabelled, *split.scored]) == list(range(200))


def test_a_held_out_protocol_refuses_training_images(tmp_path):
    folder = photo_folder(tmp_path / "in")
    shutil.copy(folder / "train/class00/0.png", folder / "test/class00/copy.png")
    with pytest.raises(TaxoscopeError, match="1 of the 13 test images.*overlap"):
        split_of(folder)
    assert split_of(folder, protocol="gcd").scored_on == "unlabelled training images"


def test_partly_labelled_data_keeps_every_label(tmp_path):
    folder = photo_folder(tmp_path / "in", names=["a", "b", "unlabelled"], test=0)
    split = split_of(folder)
    assert (split.pools.known, len(split.pools.labelled), len(split.pools.unlabelled)) == (("a", "b"), 20, 10)


def test_the_two_imagenet100_lists_are_fixed_and_share_12_classes():
    tida, gcd = ((ROOT / f"data/lists/imagenet100_{name}.txt").read_text().split() for name in ("tida", "gcd"))
    assert (len(set(tida)), len(set(gcd)), len(set(tida) & set(gcd))) == (100, 100, 12)
    assert (tida[0], tida[-1]) == ("n01558993", "n11879895")
    assert [hashlib.sha256(" ".join(names).encode()).hexdigest()[:12] for names in (tida, gcd)] == [
        "c16e50fb7252",
        "ca999f6772f9",
    ]


@pytest.mark.parametrize("sizes", [{"test": 6}, {"train": 50, "test": 0}], ids=["test images", "held out"])
def test_scoring_fewer_images_leaves_training_alone(tmp_path, sizes):
    folder = photo_folder(tmp_path / "in", **sizes)
    whole, two, three, ample = (split_of(folder, scored_per_class=most) for most in (None, 2, 3, 99))
    assert np.bincount(two.truth).tolist() == [2] * 4 and set(two.scored) < set(three.scored) < set(whole.scored)
    assert np.array_equal(two.pools.labels, whole.pools.labels)
    assert np.array_equal(two.pools.unlabelled, whole.pools.unlabelled)
    assert two.hash != whole.hash == ample.hash
    assert split_of(folder, protocol="gcd", scored_per_class=2).hash == split_of(folder, protocol="gcd").hash
