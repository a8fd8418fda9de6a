"""The vectorised tree head against walks over the tree, one image and one node at a time."""

import math
from itertools import pairwise

import pytest
import torch
from helpers import ancestry, random_tree

from taxoscope.data.taxonomy import Taxonomy
from taxoscope.inference.hierarchy import Hierarchy
from taxoscope.methods.gcd import tree_head
from taxoscope.methods.gcd.tree_head import TreeHead
from taxoscope.methods.tree import Tree

ROWS = 9


class Case:
    def __init__(self, seed):
        torch.manual_seed(seed)
        edges, leaves = random_tree(seed)
        self.known = leaves[::2]
        self.taxonomy = Taxonomy(edges).keeping(self.known)
        self.edges, self.names = self.taxonomy.edges, self.taxonomy.names
        self.tree = Tree(self.taxonomy, self.known)
        self.scores = (3 * torch.randn(len(self.names), ROWS)).double().requires_grad_()
        self.labels = torch.randint(len(self.known), (ROWS,))

    def children(self, node):
        return [child for parent, child in self.edges if parent == node]

    def own(self, node, row):
        return self.scores[self.names.index(node), row]

    def inherited(self, node, row):
        return sum(self.own(above, row) for above in ancestry(self.edges, node)[1:])

    def choices(self, node, row):
        """The log-probability of each choice on the way to `node`."""
        path = ancestry(self.edges, node)
        return [
            self.own(child, row) - sum(self.own(other, row).exp() for other in self.children(parent)).log()
            for parent, child in pairwise(path)
        ]

    def assert_same(self, got, expected):
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got, self.scores), torch.autograd.grad(expected, self.scores))


@pytest.fixture(params=range(6))
def case(request):
    return Case(request.param)


def test_the_node_conditional_loss_and_probabilities(case):
    head = TreeHead(case.tree, 4, conditional=True)
    losses = [-torch.stack(case.choices(case.known[label], row)).mean() for row, label in enumerate(case.labels)]
    case.assert_same(head.node_loss(case.scores, case.labels), sum(losses) / ROWS)
    expected = [math.exp(sum(choice.item() for choice in case.choices(node, 0))) for node in case.names]
    assert head.probabilities(case.scores)[:, 0].tolist() == pytest.approx(expected)


def test_chunks_of_rows_give_the_whole_batchs_losses(case, monkeypatch):
    monkeypatch.setitem(tree_head._CELLS, "cpu", 4 * len(case.names))
    head, features, stops = TreeHead(case.tree, 4, conditional=True), torch.randn(ROWS, 4), case.scores > 2
    stops[0] = False
    torch.nn.init.normal_(head.weight)
    scores = head(features)
    whole = {"node": head.node_loss(scores, case.labels), "cut": head.cut_loss(scores, case.labels, stops)}
    torch.testing.assert_close(head.losses(features, case.labels, stops), whole)


def test_stochastic_tree_sampling(case):
    stops = torch.rand(len(case.names), ROWS) < 0.3
    stops[0] = False

    def cut(node, row):
        if stops[case.names.index(node), row] or not case.children(node):
            return [node]
        return [end for child in case.children(node) for end in cut(child, row)]

    total = 0
    for row, label in enumerate(case.labels):
        ends = cut("n00", row)
        (target,) = set(ends) & set(ancestry(case.edges, case.known[label]))
        total += sum(case.inherited(end, row).exp() for end in ends).log() - case.inherited(target, row)
    case.assert_same(TreeHead(case.tree, 4, conditional=True).cut_loss(case.scores, case.labels, stops), total / ROWS)


def test_the_softmax_with_shared_parameters(case):
    head = TreeHead(case.tree, 4, conditional=False)
    leaves = torch.stack(
        [torch.stack([case.inherited(leaf, row) for leaf in case.known]) for row in range(ROWS)]
    ).softmax(1)
    case.assert_same(head.node_loss(case.scores, case.labels), -leaves[range(ROWS), case.labels].log().mean())
    under = [[node in ancestry(case.edges, leaf) for leaf in case.known] for node in case.names]
    torch.testing.assert_close(head.probabilities(case.scores), torch.tensor(under).double() @ leaves.T)


def test_inference_stops_at_the_deepest_confident_node(case):
    probabilities = TreeHead(case.tree, 4, conditional=True).probabilities(case.scores).T.detach()
    hierarchy, novel = Hierarchy(case.taxonomy, case.known, torch.device("cpu")), torch.arange(ROWS) % 2 == 1
    deepest, near = hierarchy.deepest(probabilities, novel), hierarchy.near_leaf(probabilities)

    def descend(p, leaves_allowed, node="n00"):
        below = [c for c in case.children(node) if p[c] > 0.5 and (leaves_allowed or c not in case.known)]
        return descend(p, leaves_allowed, below[0]) if below else node

    for row in range(ROWS):
        p = dict(zip(case.names, probabilities[row].tolist(), strict=True))
        assert case.names[deepest[row]] == descend(p, not novel[row])
        held = {
            node: sum(p[c] for c in case.children(node) if c in case.known) if case.children(node) else p[node]
            for node in case.names
            if node not in case.known
        }
        assert case.names[near[row]] == max(held, key=held.get)
    mean = dict(zip(case.names, probabilities[:3].mean(0).tolist(), strict=True))
    totals = torch.stack([probabilities[:3].sum(0), torch.zeros(len(case.names))])
    assert hierarchy.place(totals) == [descend(mean, False), "n00"]
