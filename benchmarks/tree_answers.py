"""Taxo-GCD's tree head beside its flat classifier summed up the tree, at several thresholds for a confident node.

python -m benchmarks.tree_answers TAXOGCD_RUN
"""

import sys

import numpy as np
import torch

from taxoscope.evaluation.tree_scores import TreeScorer
from taxoscope.inference.hierarchy import CONFIDENT, Hierarchy

from .inner_step import open_run
from .measuring import report


@torch.no_grad()
def main(folder: str) -> None:
    job, network, loader = open_run(folder, views=1)
    split, tree, known = job.split, job.split.pools.tree, job.split.pools.known
    batches = [network(views[0]) for _, views in loader.scan(split.scored, ("centre",), "evaluation")]
    target, head = (torch.cat([scores[name] for scores in batches]).cpu() for name in ("target", "nodes"))
    hierarchy, scorer = Hierarchy(tree, known, target.device), TreeScorer(split.tree, split.classes, len(known))
    in_full_tree, leaves = np.array([split.tree.index[name] for name in tree.names]), [tree.index[n] for n in known]
    chosen, seen = target.argmax(dim=1), split.truth < len(known)
    for source, nodes in (("tree head", head), ("flat, summed", hierarchy.probabilities({"target": target}))):
        chance, leaf = nodes[:, leaves][seen].max(dim=1)
        right = 100 * float((leaf.numpy() == split.truth[seen]).mean())
        report({"answers": source, "known_leaf_right": right, "its_probability": 100 * float(chance.mean())})
        for threshold in (0.5, 0.7, 0.9):
            answers = hierarchy.deepest(nodes - threshold + CONFIDENT, chosen >= len(known)).numpy()
            scores = scorer.of_images(split.truth, chosen.numpy(), *in_full_tree[[answers, hierarchy.near_leaf(nodes)]])
            shown = {name: scores[name] for name in ("cpb", "cpb_seen", "cpb_novel", "hierarchical_accuracy")}
            report({"threshold": threshold, "at_a_leaf": 100 * float(np.isin(answers, leaves).mean()), **shown})


if __name__ == "__main__":
    main(*sys.argv[1:])
