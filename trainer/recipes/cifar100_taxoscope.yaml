extends: _taxoscope
description: Taxoscope's own method on CIFAR-100, under the GCD protocol
split: {protocol: gcd, known_classes: 80}
method: {novel_bonus: 0.02}
train: {steps: 1500}
