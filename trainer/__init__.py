"""Configuration, the one loop, and everything that surrounds it in a run."""
