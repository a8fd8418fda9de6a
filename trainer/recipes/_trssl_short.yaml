extends: _trssl
# 100 epochs of 1,024 steps, the first ten warming up.
train: {steps: 102400, warmup: 0.1}
