extends: [_trssl, _tinyimagenet]
description: TRSSL on Tiny ImageNet, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 1
  setting: Tiny ImageNet, ResNet-18
  all: 30.3
  seen: 39.5
  novel: 20.5
