"""The graph of lazy tensors: nodes, and the regions by which they are computed."""
