"""Writes model cards that say what an output is, and only what is known or was measured of it."""
