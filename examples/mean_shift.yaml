# The split and augmentation of SimGCD's recipe for CIFAR-100, with another method and a backbone that suits a CPU.
extends: cifar100_simgcd
description: Contrastive mean-shift on cached views of DINOv2-S
model: {backbone: facebook/dinov2-small, image_size: 126, train_blocks: 1}
method:
  name: mean_shift:MeanShift
  cache_views: 2
train: {steps: 600, lr: 0.001}
