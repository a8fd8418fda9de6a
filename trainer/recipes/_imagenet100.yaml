model: {backbone: resnet50, image_size: 224}
augment: {min_area: 0.2, jitter: 0.5, grey: 0.2, blur: 0.2, centre_crop: 0.875}
train: {zero_stage: 1}
