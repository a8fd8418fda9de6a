extends: [_tida, _imagenet100]
description: TIDA on ImageNet-1k, with a ResNet-50 from scratch. No paper or run has validated its settings.
# The batch has an image for each of the 2,000 fine prototypes, and the rate grows with its square root.
train: {steps: 61440, batch_size: 2048, lr: 1.4}  # about 100 passes over the unlabelled images
