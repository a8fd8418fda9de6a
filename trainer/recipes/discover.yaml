description: What `taxoscope discover` runs on your photos
classes: auto
method: {name: discover}
model: {backbone: facebook/dinov2-small, image_size: 224}
augment: {shift_only: true, bicubic: true, centre_crop: 0.875}
train: {steps: 0, batch_size: 256, lr: 0.1, min_lr: 1e-4, warmup: 0.1, weight_decay: 1e-3}
checkpoint: {keep: 1}
tracking: {enabled: false}
