extends: [_trssl, _cifar100]
description: TRSSL on CIFAR-100, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 1
  setting: CIFAR-100, ResNet-18, 204,800 steps
  all: 60.3
  seen: 68.5
  novel: 52.1
