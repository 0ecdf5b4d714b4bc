"""Kernels on unquantized tensors."""

import numpy as np

from lazyckpt_kernels.cpu.lanes import LANES, transpose_tile
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    by_carrier,
    i32,
    jit,
    load,
    magnitude_bits,
    narrow,
    u32,
)

# The smallest float32 magnitude, as bits, that rounds to infinity in the array's type.
_overflow_bits = by_carrier(
    float32=lambda array, _: u32(INFINITY_BITS),
    uint16=lambda array, _: u32(0x7F7F8000),
    int16=lambda array, _: u32(0x477FF000),
)

_load_wide = by_carrier(
    float64=lambda row, index: row[index],
    **dict.fromkeys(("float32", "uint16", "int16"), lambda row, index: np.float64(load(row, index))),
)


@jit
def cast(source: Array, out: Array, overflowed: Array) -> None:
    """Converts 1-D `source`; sets `overflowed[0]` if a finite value became infinite."""
    limit = _overflow_bits(out, 0)
    seen = i32(0)
    for index in range(source.size):
        value = load(source, index)
        magnitude = magnitude_bits(value)
        seen = i32(seen | i32((magnitude >= limit) & (magnitude < u32(INFINITY_BITS))))
        out[index] = narrow(out, value)
    if seen:
        overflowed[0] = 1


@jit
def transpose(source: Array, out: Array) -> None:
    """Swaps the last two axes of `[batch, rows, columns]`, in tiles that stay in the cache."""
    batches, rows, columns = source.shape
    tiled_rows = rows - rows % LANES
    tiled_columns = columns - columns % LANES
    for batch in range(batches):
        base = batch * rows * columns
        for top in range(0, tiled_rows, 64):
            for column in range(0, tiled_columns, LANES):
                for row in range(top, min(top + 64, tiled_rows), LANES):
                    transpose_tile(
                        source, base + row * columns + column, columns, out, base + column * rows + row, rows
                    )
        for row in range(rows):
            for column in range(tiled_columns if row < tiled_rows else 0, columns):
                out[batch, column, row] = source[batch, row, column]


@jit
def compare(ours: Array, theirs: Array, block: int, sums: Array) -> None:
    """One float64 row of `sums` per `block` elements of two 1-D arrays, added in a fixed order.

    Columns: ours·theirs, ours², theirs², |error|, error², largest |error|, and the count of places where a
    value that is not finite differs from the other side. Such places add to no other column.
    """
    for number in range(sums.shape[0]):
        left = ours[number * block : (number + 1) * block]
        right = theirs[number * block : (number + 1) * block]
        dot = left_square = right_square = absolute = square = largest = broken = 0.0
        for index in range(left.size):
            x = _load_wide(left, index)
            y = _load_wide(right, index)
            if not (abs(x) < np.inf and abs(y) < np.inf):
                broken += not (x == y or (x != x and y != y))
                x = y = 0.0
            error = abs(x - y)
            dot += x * y
            left_square += x * x
            right_square += y * y
            absolute += error
            square += error * error
            largest = max(largest, error)
        row = sums[number]
        row[0] = dot
        row[1] = left_square
        row[2] = right_square
        row[3] = absolute
        row[4] = square
        row[5] = largest
        row[6] = broken
