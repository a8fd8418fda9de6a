extends: [_taxogcd, _cifar100_hier]
description: Taxo-GCD on CIFAR100-Hier
train: {steps: 39000}  # 200 epochs of 50,000 images
published:
  source: Taxo-GCD, Table 2
  setting: CIFAR100-Hier with adaptation, DINO ViT-B/16
  all: 83
  seen: 85
  novel: 78
