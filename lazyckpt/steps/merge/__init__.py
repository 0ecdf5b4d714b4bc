"""`merge`: several models of one architecture made into one, by mergekit's methods."""

from lazyckpt.steps.merge.step import merge

__all__ = ["merge"]
