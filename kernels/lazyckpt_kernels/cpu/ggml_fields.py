"""How the kernels for ggml's types see a block: as an array of whole numbers, its fields.

A table of strips says where each field's bits lie in the block's bytes, so one loop packs every type. This module
does not import Numba, so that callers can build those tables.
"""

SCALE = 0
"""The block's scale, as the bits of a float16."""
MINIMUM = 1
"""The block's minimum, or the scale of its sub-blocks' minimums, as the bits of a float16."""
SUB_SCALES = 8
SUB_MINIMUMS = 24
CODES = 40
FIELD_COUNT = CODES + 256

# What a kernel's `faults` array reports.
NOT_FINITE = 0
TOO_LARGE = 1

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# A type with a codebook has, from `CODES` on, the index of a point for each four or eight weights.
SIGNS = CODES + 64
"""The first of the fields that hold the signs of eight weights each."""
IQ1_SHIFT = 0.125
"""IQ1 adds this to a point's levels, or takes it off if bit `IQ1_SHIFT_BIT` of the point's index is set."""
IQ1_SHIFT_BIT = 11
