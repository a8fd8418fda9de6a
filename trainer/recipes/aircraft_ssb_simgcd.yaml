extends: [_simgcd, _aircraft_ssb]
description: SimGCD on FGVC-Aircraft, with the Semantic Shift Benchmark's known classes
train: {steps: 10400}  # 200 epochs of 6,667 images
departures:
  labels: Half of the known classes' images are labelled, but drawn by a hash, so other ones
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: FGVC-Aircraft, DINO ViT-B/16
  all: 54.2
  seen: 59.1
  novel: 51.8
