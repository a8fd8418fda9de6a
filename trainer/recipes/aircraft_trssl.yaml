extends: [_trssl_short, _fine_grained]
description: TRSSL on FGVC-Aircraft, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: FGVC-Aircraft, ResNet-18
  all: 55.4
  seen: 69.5
  novel: 41.2
