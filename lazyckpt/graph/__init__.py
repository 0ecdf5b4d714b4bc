"""Lazy tensors: nodes, the regions they are computed by, and the model that holds them."""
