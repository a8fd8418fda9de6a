extends: [_simgcd, _cifar100_lt]
description: SimGCD on CIFAR100-LT
train: {steps: 16800}  # 200 epochs of 10,847 images
published:
  source: Taxo-GCD, Table 2
  setting: CIFAR100-LT, DINO ViT-B/16
  all: 55
  seen: 60
  novel: 38
