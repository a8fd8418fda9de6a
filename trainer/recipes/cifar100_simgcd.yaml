extends: _simgcd
description: SimGCD on CIFAR-100, under the GCD protocol
split: {protocol: gcd, known_classes: 80}
method: {entropy_weight: 4}
train: {steps: 78000}  # 200 epochs of 50,000 images
published:
  source: SimGCD, as quoted in Table 1 of arXiv 2504.06120
  setting: CIFAR-100, DINO ViT-B/16
  all: 80.1
  seen: 81.2
  novel: 77.8
