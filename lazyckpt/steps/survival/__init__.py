"""How much of a merge's delta is left once its result is rounded, or quantized."""
