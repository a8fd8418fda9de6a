extends: _dino
method: {name: gcd}
split: {protocol: taxogcd, label_fraction: 0.5}
train: {batch_size: 128, lr: 0.1, min_lr: 1e-4, warmup: 0, weight_decay: 5e-5, decay_vectors: false}
log: {evaluate_every: 2000}
departures:
  prototypes: They start from semi-supervised k-means; method.initialise=random is the paper's
  rate: The last block learns at a share of the rate; method.backbone_rate=1 is the paper's
  batch: Losses span the global batch, of which exactly half is labelled
  labels: Half of each known class's images are labelled, drawn by a hash
