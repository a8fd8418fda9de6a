extends: [_simgcd, _herbarium19]
description: SimGCD on Herbarium 2019, under the GCD protocol
train: {steps: 53400}  # 200 epochs of 34,225 images
departures:
  labels: Half of the known classes' images are labelled, but drawn by a hash, so other ones
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: Herbarium 2019, DINO ViT-B/16
  all: 44.0
  seen: 58.0
  novel: 36.4
