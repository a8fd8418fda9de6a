method: {name: gcd}
model: {backbone: vit_base_patch16_224.dino, image_size: 224}
augment: {shift_only: true, bicubic: true, centre_crop: 0.875}
split: {protocol: taxogcd, label_fraction: 0.5}
train: {batch_size: 128, lr: 0.1, min_lr: 1e-4, warmup: 0, weight_decay: 5e-5, decay_vectors: false}
log: {evaluate_every: 2000}
