split: {known_classes: 80, tail: 0.01, taxonomy: cifar100_superclasses}
