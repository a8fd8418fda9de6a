extends: _colour
model: {backbone: resnet18, image_size: 64, stem: 3x3_pooled}
augment: {pad_crop: 0.5, min_area: 0.5}
