extends: _taxoscope
description: Taxoscope's own method on ImageNet-1k, under the GCD protocol. No run has validated its settings.
split: {protocol: gcd}
method: {novel_bonus: 0.02}
train: {steps: 6000, batch_size: 1024, lr: 0.08}  # three passes over the unlabelled images
