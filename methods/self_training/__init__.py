"""Taxoscope's own method: look for the novel classes where labels are missing, and then learn from those guesses."""
