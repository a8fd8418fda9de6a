extends: [_tida, _cifar10]
description: TIDA on CIFAR-10, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 1
  setting: CIFAR-10, ResNet-18
  all: 93.8
  seen: 94.2
  novel: 93.4
