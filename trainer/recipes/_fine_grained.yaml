extends: _colour
model: {backbone: resnet18, image_size: 224}
augment: {min_area: 0.5, centre_crop: 0.875}
split: {label_fraction: 0.5}
