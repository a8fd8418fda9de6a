"""SimGCD (Wen et al., 2023), and Taxo-GCD, which adds a tree head and meta-training to it."""
