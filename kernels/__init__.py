"""Mathematics on tensors that knows nothing of images, methods or runs."""
