extends: _taxoscope
description: Taxoscope's own method on CIFAR100-Hier
split: {known_classes: 80, taxonomy: cifar100_hier}
method: {novel_bonus: 0.02}
train: {steps: 1500}
