"""Kernels on unquantized tensors."""

from lazyckpt_kernels.cpu.dither import dither_from, narrow_at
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
def round_runs(source: Array, dither: Array, starts: Array, out: Array, overflowed: Array) -> None:
    """Casts with stochastic rounding. Each row is a contiguous run of a tensor, from its position in `starts`."""
    seen = i32(0)
    for row in range(source.shape[0]):
        values = source[row]
        target = out[row]
        run = dither_from(dither, starts[row])
        for index in range(values.size):
            value = load(values, index)
            target[index] = narrow_at(out, value, run, index)
            was_finite = magnitude_bits(value) < u32(INFINITY_BITS)
            seen = i32(seen | i32(was_finite & (magnitude_bits(load(target, index)) == u32(INFINITY_BITS))))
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
