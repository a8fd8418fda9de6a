extends: _tida_fine_grained
description: TIDA on Oxford-IIIT Pet, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: Oxford-IIIT Pet, ResNet-18
  all: 59.9
  seen: 75.7
  novel: 39.2
