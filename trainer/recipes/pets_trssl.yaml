extends: [_trssl_short, _fine_grained]
description: TRSSL on Oxford-IIIT Pet, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: Oxford-IIIT Pet, ResNet-18
  all: 53.9
  seen: 70.9
  novel: 36.1
