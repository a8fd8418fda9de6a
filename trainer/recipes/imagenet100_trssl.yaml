extends: [_trssl_short, _imagenet100]
description: TRSSL on ImageNet-100, with a ResNet-50 from scratch
train: {batch_size: 512}
published:
  source: Wang et al., 2023, Table 1
  setting: ImageNet-100, ResNet-50
  all: 75.4
  seen: 82.6
  novel: 67.8
