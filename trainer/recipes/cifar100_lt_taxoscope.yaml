extends: [_taxoscope, _cifar100_lt]
description: Taxoscope's own method on CIFAR100-LT
method: {novel_bonus: 0.15}
