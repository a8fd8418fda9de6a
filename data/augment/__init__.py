"""Augmentation of whole batches on the device, with its own parameters for every image.

Images are (n, 3, height, width) floats from 0 to 1. Parameters are drawn on the host, which therefore
knows which rows an operation touches without asking the device.
"""
