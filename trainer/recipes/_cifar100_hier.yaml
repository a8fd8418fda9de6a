split: {known_classes: 80, taxonomy: cifar100_hier}
method: {entropy_weight: 4}
