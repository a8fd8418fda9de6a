extends: _tida
method: {coarse: 0, fine: 0, strong_weight: 0}
train: {lr: 0.1}
