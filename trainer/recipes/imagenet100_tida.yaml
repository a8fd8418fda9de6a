extends: [_tida, _imagenet100]
description: TIDA on ImageNet-100, with a ResNet-50 from scratch
departures:
  length: The paper gives none for this data set, so it is the 200 epochs of the CIFAR release
published:
  source: Wang et al., 2023, Table 1
  setting: ImageNet-100, ResNet-50
  all: 77.6
  seen: 83.4
  novel: 71.2
