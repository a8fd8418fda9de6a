from itertools import permutations

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from taxoscope.evaluation.scores import score


def confusion(truth, predicted, shape):
    table = np.zeros(shape, np.int64)
    np.add.at(table, (truth, predicted), 1)
    return table


def test_a_category_that_is_never_predicted_does_not_shrink_the_match():
    assert score(confusion([0, 1, 2, 3], [0, 0, 2, 3], (4, 4)), 2, "ossl")["all"] == 75


def test_the_strict_novel_score_gives_no_credit_for_the_output_of_a_known_class():
    # Novel class 2 has taken over the output of known class 0, whose own images went to a new category.
    table = confusion([0, 0, 1, 1, 2, 2, 3, 3], [2, 2, 1, 1, 0, 0, 3, 3], (4, 4))
    assert [score(table, 2, "gcd")[name] for name in ("novel", "novel_strict")] == [100, 50]


def test_the_protocols_differ_where_they_should():
    # The known classes are swapped with each other, and one novel image is given a known class.
    table = confusion([0, 0, 1, 1, 2, 2, 3, 3], [1, 1, 0, 0, 3, 3, 2, 0], (4, 4))
    ossl, gcd = score(table, 2, "ossl"), score(table, 2, "gcd")
    assert [ossl[name] for name in ("all", "seen", "novel")] == [87.5, 0, 75]
    assert [gcd[name] for name in ("all", "seen", "novel", "seen_as_named")] == [87.5, 100, 75, 0]
    crossed = confusion([0, 1], [1, 0], (2, 2))
    assert (score(crossed, 1, "ossl")["novel"], score(crossed, 1, "gcd")["novel"]) == (0, 100)


@pytest.mark.parametrize("categories", [3, 5, 6])
def test_against_brute_force_and_scikit_learn(categories):
    random = np.random.default_rng(categories)
    truth = random.integers(0, 5, 200)
    predicted = np.where(random.random(200) < 0.5, (truth + 1) % categories, random.integers(0, categories, 200))
    scores = score(confusion(truth, predicted, (5, categories)), 2, "ossl")
    best = max((np.array(names)[predicted] == truth).mean() for names in permutations(range(6)))
    assert scores["all"] == pytest.approx(100 * best)
    assert scores["nmi"] == pytest.approx(100 * normalized_mutual_info_score(truth, predicted))
    assert scores["ari"] == pytest.approx(100 * adjusted_rand_score(truth, predicted))


def test_no_images_give_null_scores_under_the_same_keys():
    assert score(np.zeros((2, 2), int), 1, "ossl") == dict.fromkeys(score(np.eye(2, dtype=int), 1, "ossl"))
