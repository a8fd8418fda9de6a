extends: _simgcd
# Eq. 11 as printed: 0.35 on both contrastive losses, and 0.65 on both classifier losses.
method:
  contrast_weight: 0.35
  label_weight: 0.65
  tree_head: conditional
  meta: second_order
train: {batch_size: 256}
