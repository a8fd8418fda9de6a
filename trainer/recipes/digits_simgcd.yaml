extends: _simgcd
description: SimGCD on scikit-learn's digits, in a minute on a CPU
model: {backbone: small_cnn, pretrained: false, image_size: 8, mean: [0.3, 0.3, 0.3], std: [0.38, 0.38, 0.38]}
split: {protocol: gcd}
method: {entropy_weight: 2, initialise: data}
augment: {shift_only: false, bicubic: false, centre_crop: 1, min_area: 1, flip: 0, distort: 0.15}
train: {steps: 600, batch_size: 64, lr: 0.03, warmup: 0.05, precision: fp32}
checkpoint: {every: 100}
log: {every: 10, evaluate_every: 100}
departures:
  rate: A small CNN learns whole and from scratch, with a narrower projector
  labels: Half of the known classes' images are labelled, drawn by a hash
