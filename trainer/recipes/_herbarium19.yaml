split: {protocol: gcd, known_classes: ssb_herbarium19, label_fraction: 0.5}
