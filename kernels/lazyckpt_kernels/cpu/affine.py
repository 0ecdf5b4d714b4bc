"""MLX's affine format: a weight is its group's scale times its code, plus the group's bias.

Arrays are 1-D. Codes are one stream of bits, from the lowest, so eight of them fill as many bytes as each has bits.
The rule is that of `mx.quantize` on a CPU: https://github.com/ml-explore/mlx/blob/main/mlx/backend/cpu/quantized.cpp
"""

import numpy as np

from lazyckpt_kernels.cpu.integer import TO_INTEGER
from lazyckpt_kernels.cpu.lanes import LANES, bits, floats, joined, narrowed, read, where, widened, write
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    amax_bits,
    bits_of,
    f32,
    float_of,
    i32,
    inline,
    jit,
    load,
    narrow,
    u32,
)
from lazyckpt_kernels.cpu.spans import lane_numbers, rounded_like

_LEAST_SCALE = f32(1e-7)
u64 = np.uint64


@inline
def _ordered(value_bits: Scalar) -> Scalar:
    """Integers in the order of the floats, and back again. Comparing those lets a loop vectorise."""
    return i32(value_bits ^ (value_bits >> i32(31)) & i32(0x7FFFFFFF))


@inline
def _fit(values: Array, largest_code: Scalar) -> tuple[Scalar, Scalar]:
    """The scale and the bias. They give the end of the range that is further from zero exactly, and zero too."""
    least = i32(0x7FFFFFFF)
    greatest = i32(-0x80000000)
    for index in range(values.size):
        key = _ordered(i32(bits_of(load(values, index))))
        least = min(least, key)
        greatest = max(greatest, key)
    low = float_of(u32(_ordered(least)))
    high = float_of(u32(_ordered(greatest)))
    scale = max((high - low) / largest_code, _LEAST_SCALE)
    edge = low
    if not abs(low) > abs(high):
        edge = high
        scale = -scale
    steps = np.rint(edge / scale)
    if steps == 0:
        return scale, f32(0)
    return edge / steps, edge


@jit
def encode(weight: Array, code_bits: int, codes: Array, scales: Array, biases: Array, invalid: Array) -> None:
    width = weight.size // scales.size
    largest_code = f32((1 << code_bits) - 1)
    # Each half of eight codes is gathered in 32 bits.
    shifts = (lane_numbers() & 3) * code_bits
    for group in range(scales.size):
        start = group * width
        values = weight[start : start + width]
        scale, bias = _fit(values, largest_code)
        if amax_bits(values, 0) >= u32(INFINITY_BITS) or not abs(scale) < np.inf:
            invalid[0] = 1
        scales[group] = narrow(scales, scale)
        biases[group] = narrow(biases, bias)
        for position in range(start, start + width, LANES):
            steps = (widened(weight, read(weight, position)) - bias) / scale
            fields = (bits(min(max(steps, 0.0), largest_code) + TO_INTEGER) & 0xFF) << shifts
            low = joined(where(lane_numbers() < 4, fields, 0))
            high = joined(where(lane_numbers() < 4, 0, fields))
            stream = u64(low) | u64(high) << u64(4 * code_bits)
            first = position // LANES * code_bits
            for byte in range(code_bits):
                codes[first + byte] = stream >> u64(8 * byte)


@jit
def decode(codes: Array, scales: Array, biases: Array, code_bits: int, out: Array) -> None:
    """As `mx.dequantize` does, it rounds the product and the sum to the scales' type."""
    width = out.size // scales.size
    shifts = (lane_numbers() & 3) * code_bits
    for group in range(scales.size):
        scale = load(scales, group)
        bias = load(biases, group)
        for position in range(group * width, (group + 1) * width, LANES):
            first = position // LANES * code_bits
            stream = u64(0)
            for byte in range(code_bits):
                stream |= u64(codes[first + byte]) << u64(8 * byte)
            halves = where(lane_numbers() < 4, u32(stream), u32(stream >> u64(4 * code_bits)))
            levels = floats(halves >> shifts & (1 << code_bits) - 1 | 150 << 23) - 2.0**23
            values = rounded_like(scales, rounded_like(scales, levels * scale) + bias)
            write(out, position, narrowed(out, values))
