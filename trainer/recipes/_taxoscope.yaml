extends: _dino
method: {name: self_training}
split: {protocol: taxogcd, label_fraction: 0.5}
train: {steps: 600, batch_size: 128, lr: 0.03, min_lr: 0, warmup: 0.05, weight_decay: 0}
log: {evaluate_every: 0}
