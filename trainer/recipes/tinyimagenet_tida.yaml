extends: [_tida, _tinyimagenet]
description: TIDA on Tiny ImageNet, with a ResNet-18 from scratch
departures:
  length: The paper gives none for this data set, so it is the 200 epochs of the CIFAR release
published:
  source: Wang et al., 2023, Table 1
  setting: Tiny ImageNet, ResNet-18
  all: 37.2
  seen: 45.7
  novel: 28.4
