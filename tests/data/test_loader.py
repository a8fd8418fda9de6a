import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from taxoscope.data import pixels
from taxoscope.data.augment.views import Views
from taxoscope.data.chance import hashes
from taxoscope.data.loader import Loader, Stream
from taxoscope.data.plan import WINDOW, Plan, share
from taxoscope.data.settings import AugmentSettings, SplitSettings
from taxoscope.data.shards import Shards
from taxoscope.data.split import draw_split

STREAMS = {"labelled": Stream(7, ("weak",), 1), "unlabelled": Stream(7, ("weak", "weak", "strong"), 1)}


def loader(digits, rank=0, ranks=1, workers=2):
    shards = Shards(str(digits))
    views = Views(AugmentSettings(pad_crop=0.5, jitter=0.6, blur=0.3, grey=0.2), 8)
    return Loader(
        shards, draw_split(shards, SplitSettings()).pools, views, 8, 3, torch.device("cpu"), rank, ranks, workers
    )


def test_the_hash_is_splitmix64():
    assert hashes(np.uint64(0), [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(0, 2**40))
def test_every_pass_holds_every_id_once_and_reads_a_few_shards_at_a_time(sizes, seed):
    shards = np.repeat(np.arange(len(sizes)), sizes).astype(np.uint32)
    ids = np.arange(len(shards))
    for order in Plan(ids, shards, seed, "x").at(np.arange(3 * len(ids))).reshape(3, -1):
        assert sorted(order) == ids.tolist()
        assert max(len(set(shards[order[:cut]]) & set(shards[order[cut:]])) for cut in ids) <= WINDOW


def test_pitfall_24_uneven_shards_give_every_rank_rows_at_every_step():
    plan = Plan(np.arange(62), np.repeat([0, 1, 2], [5, 17, 40]).astype(np.uint32), 0, "x")
    steps = [[plan.at(10 * step + np.array(share(10, rank, 4))) for rank in range(4)] for step in range(31)]
    assert {tuple(map(len, step)) for step in steps} == {(3, 3, 2, 2)}
    assert np.bincount(np.concatenate([ids for step in steps for ids in step])).tolist() == [5] * 62


def test_pitfall_26_short_epochs_differ_and_together_cover_everything():
    plan = Plan(np.arange(100), (np.arange(100) // 10).astype(np.uint32), 0, "x")
    epochs = plan.at(np.arange(200)).reshape(8, 25)
    assert len({tuple(epoch) for epoch in epochs}) == 8
    assert sorted(epochs[:4].ravel()) == list(range(100))


@pytest.mark.parametrize("resident", [True, False])
def test_ranks_slice_one_global_batch_from_any_starting_step(digits, monkeypatch, resident):
    whole = list(loader(digits).batches(STREAMS, range(13)))[-1]
    monkeypatch.setattr(pixels, "RESIDENT_BYTES", 2**30 * resident)
    for rank in range(3):
        (part,) = loader(digits, rank, 3, workers=rank + 1).batches(STREAMS, range(12, 13))
        for pool, rows in part.rows.items():
            place = slice(rows.own.start, rows.own.stop + 1)
            assert torch.equal(rows.ids, whole.rows[pool].ids[place])
            torch.testing.assert_close(rows.views, whole.rows[pool].views[:, place], atol=1e-5, rtol=0)
    unlabelled = whole.rows["unlabelled"]
    assert torch.equal(unlabelled.views[:, -1], unlabelled.views[:, 0])  # the lookahead wraps round
    assert not torch.equal(unlabelled.views[0], unlabelled.views[1])
    assert (unlabelled.labels == -1).all() and (whole.rows["labelled"].labels < 5).all()


@pytest.mark.parametrize("count", [3, 1797])
def test_pitfall_25_a_pass_yields_each_id_once_over_all_ranks(digits, count):
    scans = [loader(digits, rank, 4).scan(np.arange(count), ("centre",), "x") for rank in range(4)]
    assert [number for scan in scans for ids, _ in scan for number in ids] == list(range(count))
