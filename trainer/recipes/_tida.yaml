method: {name: tida, coarse: 0.2, fine: 2}
split: {protocol: ossl, label_fraction: 0.1}
# 200 epochs of 1,024 steps, the first ten warming up.
train: {steps: 204800, batch_size: 256, lr: 0.5, min_lr: 0.001, warmup: 0.05, weight_decay: 1e-4}
