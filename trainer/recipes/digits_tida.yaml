extends: _tida
description: TIDA on scikit-learn's digits, in a minute on a CPU
# No batch normalisation anywhere, so the losses do not depend on the number of ranks.
model: {backbone: small_cnn, image_size: 8, mean: [0.3, 0.3, 0.3], std: [0.38, 0.38, 0.38]}
method: {coarse: 0.5, level_mlp: false, sweep_every: 200, prior: depleted}
augment: {min_area: 1, flip: 0, distort: 0.15, strong_operations: 1, cutout: 0.25}
train: {steps: 600, batch_size: 64, lr: 0.03, precision: fp32}
checkpoint: {every: 100}
log: {every: 10, evaluate_every: 100}
