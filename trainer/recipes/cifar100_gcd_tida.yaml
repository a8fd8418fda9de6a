extends: [_tida, _dino]
description: TIDA on the last block of a pretrained ViT, under the GCD protocol. It is in neither paper.
split: {protocol: gcd, known_classes: 80, label_fraction: 0.5}
method: {prior: depleted}
train: {steps: 20480, lr: 0.1}
