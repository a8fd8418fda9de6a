augment: {jitter: 0.5, grey: 0.2, blur: 0.2}
