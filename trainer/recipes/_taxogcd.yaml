extends: _simgcd
# Eq. 11 as printed: 0.35 on both contrastive losses, and 0.65 on both classifier losses.
method:
  contrast_weight: 0.35
  label_weight: 0.65
  tree_head: conditional
  meta: second_order
train: {batch_size: 256}
departures:
  pool: Training sees unlabelled images too; method.labelled_only=true follows the paper's text
  temperatures: The contrastive temperatures are SimGCD's, which the paper prints the other way round
  tree: Training does not see the novel leaves
