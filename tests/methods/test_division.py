"""One rank's work outside the backbone, counted as ranks are added."""

from benchmarks.division import growth


def test_only_the_columns_of_a_contrastive_loss_grow_with_the_ranks():
    found = growth(classes=1000, side=8)
    for part, figure in (("tida", "gflop"), ("tida", "peak_gb"), ("simgcd", "gflop")):
        assert 1 <= found[part][figure][2] <= 1.25
    assert 7 < found["contrast"]["gflop"][2] <= 8.1
