"""Semi-supervised clustering of frozen features. It sees given labels only, and docs/methods.md describes it."""
