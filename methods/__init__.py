"""Backbones, heads and losses. A method knows nothing of engines, checkpoints or tracking."""
