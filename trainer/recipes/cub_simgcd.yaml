extends: [_simgcd, _cub]
description: SimGCD on CUB-200-2011, with the Semantic Shift Benchmark's known classes
method: {entropy_weight: 2}
train: {steps: 9200}  # 200 epochs of 5,994 images
departures:
  labels: Half of the known classes' images are labelled, but drawn by a hash, so other ones
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: CUB-200-2011, DINO ViT-B/16
  all: 60.3
  seen: 65.6
  novel: 57.7
