extends: [_taxoscope, _cifar100_lt]
description: Taxoscope's own method on CIFAR100-LT
method: {rare_bonus: 0.045}  # On unused training images, a larger one loses All to SimGCD.
