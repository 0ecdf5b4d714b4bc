"""`quantize(fit=)`: gives each weight the format that leaves the least KL divergence within a size.

A `menu` lists the groups of weights that must share a format, and the formats that each may have. `prediction`
estimates the KL divergence of one such option from a few rows, `choice` decides which options are worth estimating,
and `knapsack` picks one for each group. `step` runs all that, and holds the files to the size.
"""

from lazyckpt.steps.quantize.fit.step import Fit

__all__ = ["Fit"]
