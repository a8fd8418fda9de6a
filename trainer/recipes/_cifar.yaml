model: {backbone: resnet18, image_size: 32, stem: 3x3}
augment: {pad_crop: 0.5, min_area: 0.5, jitter: 0.6, solarise: 0.1, equalise: 0.1}
