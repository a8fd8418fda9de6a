extends: [_simgcd, _cifar100_hier]
description: SimGCD on CIFAR100-Hier
train: {steps: 78000}  # 200 epochs of 50,000 images
published:
  source: Taxo-GCD, Table 2
  setting: CIFAR100-Hier, DINO ViT-B/16
  all: 80
  seen: 81
  novel: 75
