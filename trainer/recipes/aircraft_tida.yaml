extends: _tida_fine_grained
description: TIDA on FGVC-Aircraft, with a ResNet-18 from scratch
published:
  source: Wang et al., 2023, Table 2
  setting: FGVC-Aircraft, ResNet-18
  all: 57.4
  seen: 71.1
  novel: 43.7
