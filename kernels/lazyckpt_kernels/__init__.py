"""Compute kernels, one module per family, with the same names and arguments in `cpu` and `gpu`.

A kernel is named `family.function`. It takes C-contiguous arrays and plain numbers, fills its output
arrays, allocates nothing and returns nothing. An array's element type says which float it carries:

    float32 -> float32      uint16 -> bfloat16      int16 -> float16      uint8 -> float8_e4m3fn
"""
