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
  temperatures: They are SimGCD's, where the paper prints method.contrast_temperature=0.07 and method.supcon_temperature=1
  tree: Training does not see the novel leaves
