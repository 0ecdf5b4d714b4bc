"""Checkpoints that a trainer saved as one file for each of its processes."""
