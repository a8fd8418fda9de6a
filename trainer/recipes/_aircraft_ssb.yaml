split: {protocol: gcd, known_classes: ssb_aircraft, label_fraction: 0.5}
