"""Measures how much of a merge's delta (its change to the base weights) is left after rounding or quantizing."""
