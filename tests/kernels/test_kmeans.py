import pytest
import torch
import torch.nn.functional as F
from forked import on_ranks
from sklearn.metrics import adjusted_rand_score

from taxoscope.kernels import kmeans as module
from taxoscope.kernels.collectives import ALONE
from taxoscope.kernels.kmeans import Plan, kmeans


def blobs(sizes, noise=0.2):
    """The rows are sorted by class, so that ranks hold different classes."""
    random, truth = torch.Generator().manual_seed(0), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), 48, generator=random)
    return F.normalize(centres[truth] + noise * torch.randn(len(truth), 48, generator=random)), truth


def agreement(rows, truth, centres):
    return adjusted_rand_score(truth, (rows @ centres.T).argmax(dim=1))


def test_known_clusters_keep_their_places_and_the_others_are_found():
    rows, truth = blobs([40] * 6)
    labelled = (truth < 3) & (torch.arange(240) % 10 == 0)
    pinned = torch.stack([rows[labelled & (truth == label)].sum(dim=0) for label in range(3)])
    centres = kmeans(rows[~labelled], 6, seed=0, pinned=pinned)
    means = F.normalize(torch.stack([rows[truth == label].sum(dim=0) for label in range(6)]))
    found = (centres @ means.T).argmax(dim=1).tolist()
    assert found[:3] == [0, 1, 2] and sorted(found) == list(range(6))
    torch.testing.assert_close(centres, means[found])


@pytest.mark.parametrize("sizes", [[400, 6, 6, 6, 6], [1, 1, 1], [9] * 60])
def test_merging_keeps_small_clusters(sizes):
    rows, truth = blobs(sizes)
    assert agreement(rows, truth, kmeans(rows, len(sizes), 0, merging=True)) == 1


@pytest.mark.parametrize(("merging", "least"), [(False, 0.97), (True, 0.999)])
def test_a_large_problem_is_seeded_in_batches_and_stays_within_its_plan(monkeypatch, merging, least):
    monkeypatch.setattr(module, "LARGE", 2**16)
    monkeypatch.setattr(module, "SEEDED_SINGLY", 16)
    monkeypatch.setitem(module._CELLS, "cpu", 2**16)
    cosines, blocks = module.Rows.cosines, []
    monkeypatch.setattr(module.Rows, "cosines", lambda *given: (blocks.append(x.numel()) or x for x in cosines(*given)))
    rows, truth = blobs([70] * 200)
    assert agreement(rows, truth, kmeans(rows, 200, 0, merging=merging)) >= least
    assert max(blocks) < 2**16 + 1000 and sum(blocks) <= Plan(len(rows), 200, merging).cells


def test_identical_rows_are_merged_in_few_passes(monkeypatch):
    monkeypatch.setattr(module, "LARGE", 1)
    join, passes = module._join_cheapest, []
    monkeypatch.setattr(module, "_join_cheapest", lambda *given: passes.append(1) or join(*given))
    centres = kmeans(torch.eye(4)[:1].expand(50, 4), 100, 0, merging=True)
    assert centres.tolist() == [[1, 0, 0, 0]] * 100 and len(passes) <= 4 * 5


def on_overlapping_blobs(ranks):
    rows = blobs([50] * 40, noise=1.2)[0].double()
    own = rows.tensor_split([0, 1203] if ranks.count == 3 else [])[ranks.index]  # the first of three has no row
    with pytest.MonkeyPatch.context() as patch:
        small = [kmeans(own, 12, 1, ranks, pinned=rows[:3]), kmeans(own, 12, 1, ranks, merging=True)]
        patch.setattr(module, "LARGE", 2**10)
        patch.setattr(module, "SEEDED_SINGLY", 4)
        return [*small, kmeans(own, 40, 1, ranks), kmeans(own, 20, 1, ranks, merging=True)]


def test_the_number_of_ranks_changes_nothing():
    torch.testing.assert_close(on_ranks(on_overlapping_blobs, 3), [on_overlapping_blobs(ALONE)] * 3)
