method: {name: tida, coarse: 0.2, fine: 2, prior: uniform}
split: {protocol: ossl, label_fraction: 0.1}
# 200 epochs of 1,024 steps, the first ten warming up.
train: {steps: 204800, batch_size: 256, lr: 0.5, min_lr: 0.001, warmup: 0.05, weight_decay: 1e-4}
departures:
  model: The last step is scored, where the authors' release keeps the best epoch on test data
  labels: As many labels are drawn, but by a hash, so of other images
  schedule: The rate changes at every step, not once an epoch
  rest: docs/methods.md lists the smaller ones
