model: {backbone: vit_base_patch16_224.dino, image_size: 224}
augment: {shift_only: true, bicubic: true, centre_crop: 0.875}
