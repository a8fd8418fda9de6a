split: {protocol: gcd, known_classes: ssb_cars, label_fraction: 0.5}
