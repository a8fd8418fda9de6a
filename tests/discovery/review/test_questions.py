"""The choice of questions, on features whose truth is known."""

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.questions import errors
from benchmarks.reviewer import at_random, by_questions, next_round, reviewing
from benchmarks.tasks import Task
from taxoscope.discovery.annotations.replay import replay
from taxoscope.discovery.review import actions
from taxoscope.discovery.review.pairs import pairs


def blobs(seed):
    """Eight classes that overlap, of which five are known."""
    random, truth = np.random.default_rng(seed), np.repeat(np.arange(8), 60)
    features = random.normal(size=(8, 64))[truth] + 2.5 * random.normal(size=(480, 64))
    labels = np.where((truth < 5) & (np.arange(480) % 60 < 8), truth, -1)
    return Task("blobs", F.normalize(torch.tensor(features).float()), list("abcdefgh"), 5, truth, labels)


def removed(task):
    before = errors(task, first := next_round(task))
    after = (errors(task, [*reviewing(task, first, how, 30)][-1][1]) for how in (by_questions, at_random))
    return before, *(1 - left / before for left in after)


def test_answers_remove_half_of_the_errors_and_far_more_than_random_labels():
    """One task's share varies by several points with any change to the clustering, so this is the mean of four."""
    before, asked, random = np.mean([removed(blobs(seed)) for seed in range(4)], axis=0)
    assert before > 20 and asked >= 1 / 2 and asked >= 2 * random


def test_a_new_category_is_compared_with_others_until_it_is_named():
    def after(change):
        return replay(current.round, [*current.said.events, change.event])

    def compared():
        return {current.names[pair.categories[0]] for pair in pairs(current)}

    current = next_round(blobs(0))
    first, second, *others = new = current.names[5:]
    assert not actions.keep_apart(current, [first, second]).event.labels
    current = after(actions.confirm(current, [int(current.members(5)[0])]))
    assert compared() == set(new)
    current = after(actions.rename(current, first, "heron"))
    assert compared() == {second, *others}
