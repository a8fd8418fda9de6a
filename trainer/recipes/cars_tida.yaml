extends: _tida_fine_grained
description: TIDA on Stanford Cars, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: Stanford Cars, ResNet-18
  all: 66.0
  seen: 85.9
  novel: 43.5
