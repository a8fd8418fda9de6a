"""Too few labels, classes or images: each trains, or says why not."""

import pytest
from helpers import losses, photo_folder

import taxoscope
from taxoscope import TaxoscopeError

SHORT = {"train.steps": 2, "log.every": 1, "tracking.enabled": False}


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["unlabelled"], {"classes": 3}, "no label"),
        (["a", "b"], {"split.known_classes": 2, "split.label_fraction": 1}, "no unlabelled"),
        (["a"], {}, "too few"),
        (["a", "unlabelled"], {"classes": 2}, None),
        (["a", "b"], {}, None),
    ],
)
def test_fewer_images_than_a_batch(rank, tmp_path, names, settings, message):
    data = taxoscope.pack(photo_folder(tmp_path / "in", names=names, train=3, test=1), tmp_path / "data")
    arguments = taxoscope.train, "digits_tida", data, tmp_path / "run"
    if message:
        with pytest.raises(TaxoscopeError, match=message):
            rank(*arguments, overrides=SHORT | settings)
    else:
        rank(*arguments, overrides=SHORT | settings)
        assert [0 < loss < 100 for loss in losses(tmp_path / "run").values()] == [True, True]
