extends: [_taxogcd, _cifar100_lt]
description: Taxo-GCD on CIFAR100-LT
train: {steps: 8400}  # 200 epochs of 10,847 images
published:
  source: Taxo-GCD, Table 2
  setting: CIFAR100-LT with adaptation, DINO ViT-B/16
  all: 63
  seen: 67
  novel: 48
