extends: [_simgcd, _awa2_lt]
description: SimGCD on AWA2-LT
train: {steps: 38400}  # 200 epochs of 24,622 images
published:
  source: Taxo-GCD, Table 2
  setting: AWA2-LT, DINO ViT-B/16
  all: 70
  seen: 73
  novel: 59
