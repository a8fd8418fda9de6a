extends: [_trssl, _cifar10]
description: TRSSL on CIFAR-10, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 1
  setting: CIFAR-10, ResNet-18
  all: 92.2
  seen: 94.9
  novel: 89.6
