extends: [_simgcd, _cars_ssb]
description: SimGCD on Stanford Cars, with the Semantic Shift Benchmark's known classes
train: {steps: 12600}  # 200 epochs of 8,144 images
departures:
  labels: Half of the known classes' images are labelled, but drawn by a hash, so other ones
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: Stanford Cars, DINO ViT-B/16
  all: 53.8
  seen: 71.9
  novel: 45.0
