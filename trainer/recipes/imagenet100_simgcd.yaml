extends: _simgcd
description: SimGCD on ImageNet-100, under the GCD protocol and with GCD's list of classes
split: {protocol: gcd}
train: {steps: 198400}  # 200 epochs of about 127,000 images
log: {evaluate_every: 10000}
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: ImageNet-100 (GCD's classes), DINO ViT-B/16
  all: 83.0
  seen: 93.1
  novel: 77.9
