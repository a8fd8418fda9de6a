"""A run's folder: its settings, its files, its lock, and the migrations from earlier formats."""
