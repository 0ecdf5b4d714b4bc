"""`merge`: several models of one architecture made into one, by mergekit's methods."""

from lazyckpt.transforms.merging.step import merge

__all__ = ["merge"]
