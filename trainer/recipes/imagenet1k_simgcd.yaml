extends: _simgcd
description: SimGCD on ImageNet-1k, under the GCD protocol
split: {protocol: gcd}
# The authors use eight GPUs of 128 images, and scale the rate by their number.
train: {steps: 250200, batch_size: 1024, lr: 0.8, min_lr: 8e-4}  # 200 epochs of 1,281,167 images
log: {evaluate_every: 25000}
departures:
  negatives: The authors' contrastive losses and mean entropy span one GPU's 128 images, and ours all 1,024
published:
  source: Wen et al., 2023, as the README of CVMI-Lab/SimGCD quotes it
  setting: ImageNet-1k, DINO ViT-B/16
  all: 57.1
  seen: 77.3
  novel: 46.9
