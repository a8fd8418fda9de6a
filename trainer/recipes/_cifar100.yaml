model:
  backbone: resnet18
  image_size: 32
  stem: 3x3
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
augment: {pad_crop: 0.5, min_area: 0.5, jitter: 0.6, solarise: 0.1, equalise: 0.1}
