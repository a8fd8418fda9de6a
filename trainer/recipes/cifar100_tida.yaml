extends: [_tida, _cifar100]
description: TIDA on CIFAR-100, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 1
  setting: CIFAR-100, ResNet-18, 204,800 steps
  all: 65.3
  seen: 73.3
  novel: 56.6
