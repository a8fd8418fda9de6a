# The table holds out 60 images a class, and the smallest class has 100.
split: {known_classes: 40, counts: awa2_lt, holdout: 0.6, taxonomy: awa2}
