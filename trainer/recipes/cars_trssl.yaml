extends: [_trssl_short, _fine_grained]
description: TRSSL on Stanford Cars, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: Stanford Cars, ResNet-18
  all: 60.4
  seen: 83.5
  novel: 37.1
