extends: [_taxogcd, _awa2_lt]
description: Taxo-GCD on AWA2-LT
train: {steps: 19200}  # 200 epochs of 24,622 images
published:
  source: Taxo-GCD, Table 2
  setting: AWA2-LT with adaptation, DINO ViT-B/16
  all: 72
  seen: 76
  novel: 64
