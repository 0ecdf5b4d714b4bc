"""Arithmetic: each module has a `Codec`, and the nodes that run its kernels."""
