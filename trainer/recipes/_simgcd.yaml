extends: _dino
method: {name: gcd, backbone_rate: 1, initialise: random}
split: {protocol: taxogcd, label_fraction: 0.5}
train: {batch_size: 128, lr: 0.1, min_lr: 1e-4, warmup: 0, weight_decay: 5e-5, decay_vectors: false}
log: {evaluate_every: 2000}
departures:
  batch: Losses span the global batch, of which exactly half is labelled
  labels: Half of each known class's images are labelled, drawn by a hash
