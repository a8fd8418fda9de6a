extends: [_tida, _fine_grained]
method: {coarse: 0.4, fine: 2.5}
train: {lr: 1.5}
departures:
  length: The paper gives none for this data set, so it is the 200 epochs of the CIFAR release
