"""Other layouts of the same model: what GGUF, MLX, Meta, Megatron and a loaded transformers model call each weight.

`naming.py` has the common interface, and `arrangements.py` the invertible operations that the tables are built of.
"""
