split: {protocol: gcd, known_classes: ssb_cub, label_fraction: 0.5}
