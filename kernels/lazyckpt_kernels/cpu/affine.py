"""MLX's affine format: a weight is its group's scale times its code, plus the group's bias.

Arrays are 1-D. Codes are one stream of bits, from the lowest, so eight of them fill as many bytes as each has bits.
The rule is that of `mx.quantize` on a CPU: https://github.com/ml-explore/mlx/blob/main/mlx/backend/cpu/quantized.cpp
"""

import numpy as np

from lazyckpt_kernels.cpu.lanes import (
    LANES,
    STACK_FLOATS,
    as_floats,
    bits,
    joined,
    largest,
    narrowed,
    read,
    read_widened_pairs,
    stack_floats,
    where,
    widened,
    write,
    write_pairs,
)
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    amax_bits,
    f32,
    float_of,
    inline,
    jit,
    load,
    magnitude_bits,
    narrow,
    u32,
)
from lazyckpt_kernels.cpu.spans import lane_numbers, look_up, rounded_like

_LEAST_SCALE = f32(1e-7)
_SIGN = 0x80000000
_ALL_BITS = 0xFFFFFFFF
u64 = np.uint64


@inline
def _greatest(values: Scalar) -> Scalar:
    """The greatest of eight floats. They are compared as integers that have the same order."""
    raw = bits(values)
    key = largest(where(raw < _SIGN, raw + _SIGN, _ALL_BITS - raw))
    return float_of(u32(key - _SIGN) if key >= _SIGN else u32(_ALL_BITS - key))


@inline
def range_of(weight: Array, start: int, width: int) -> tuple[Scalar, Scalar]:
    """The least and the greatest weight of a group."""
    least = greatest = widened(weight, read(weight, start))
    for position in range(start, start + width, 2 * LANES):
        even, odd = read_widened_pairs(weight, position)
        least = min(least, min(even, odd))
        greatest = max(greatest, max(even, odd))
    return -_greatest(0.0 - least), _greatest(greatest)


@inline
def fit_range(low: Scalar, high: Scalar, largest_code: Scalar) -> tuple[Scalar, Scalar]:
    """A group's scale and bias, which represent both zero and the far end of its range exactly."""
    scale = max((high - low) / largest_code, _LEAST_SCALE)
    edge = low
    if not abs(low) > abs(high):
        edge = high
        scale = -scale
    steps = np.rint(edge / scale)
    if steps == 0:
        return scale, f32(0)
    return edge / steps, edge


@inline
def _codes(values: Scalar, scale: Scalar, bias: Scalar, largest_code: Scalar) -> Scalar:
    steps = (values - bias) / scale
    return bits(min(max(steps, 0.0), largest_code) + TO_INTEGER) & 0xFF


@inline
def _write_nibbles(weight: Array, start: int, width: int, scale: Scalar, bias: Scalar, codes: Array) -> None:
    for position in range(start, start + width, 2 * LANES):
        even, odd = read_widened_pairs(weight, position)
        write(codes, position >> 1, _codes(even, scale, bias, f32(15)) | _codes(odd, scale, bias, f32(15)) << 4)


@inline
def write_stream(weight: Array, start: int, width: int, scale: Scalar, bias: Scalar, size: int, codes: Array) -> None:
    """Quantizes a group, and packs its codes of `size` bits into the bit stream."""
    shifts = (lane_numbers() & 3) * size
    for position in range(start, start + width, LANES):
        fields = _codes(widened(weight, read(weight, position)), scale, bias, f32((1 << size) - 1)) << shifts
        low = joined(where(lane_numbers() < 4, fields, 0))
        high = joined(where(lane_numbers() < 4, 0, fields))
        stream = u64(low) | u64(high) << u64(4 * size)
        first = position // LANES * size
        for byte in range(size):
            codes[first + byte] = stream >> u64(8 * byte)


@jit
def encode(weight: Array, code_bits: int, codes: Array, scales: Array, biases: Array, invalid: Array) -> None:
    """Quantizes a weight to MLX's affine format. Groups go in batches, so that their divisions overlap."""
    width = weight.size // scales.size
    largest_code = f32((1 << code_bits) - 1)
    exact_scales = stack_floats()
    exact_biases = stack_floats()
    for first in range(0, scales.size, STACK_FLOATS):
        count = min(STACK_FLOATS, scales.size - first)
        overall = amax_bits(weight[first * width : (first + count) * width], 0)
        for group in range(count):
            low, high = range_of(weight, (first + group) * width, width)
            exact_scales[group], exact_biases[group] = fit_range(low, high, largest_code)
        for group in range(count):
            start = (first + group) * width
            scale = exact_scales[group]
            bias = exact_biases[group]
            overall = max(overall, magnitude_bits(scale))
            scales[first + group] = narrow(scales, scale)
            biases[first + group] = narrow(biases, bias)
            if code_bits == 4:
                _write_nibbles(weight, start, width, scale, bias, codes)
            else:
                write_stream(weight, start, width, scale, bias, code_bits, codes)
        if overall >= u32(INFINITY_BITS):
            invalid[0] = 1


@inline
def _values(fields: Scalar, size: int, scale: Scalar, bias: Scalar, scales: Array) -> Scalar:
    """Dequantizes the lowest `size` bits of each lane, rounding to the scales' type as `mx.dequantize` does."""
    levels = as_floats(fields & (1 << size) - 1)
    return rounded_like(scales, rounded_like(scales, levels * scale) + bias)


@inline
def _read_nibbles(codes: Array, start: int, width: int, scale: Scalar, bias: Scalar, scales: Array, out: Array) -> None:
    """Dequantizes a group of 4-bit codes, through a table of its sixteen possible values."""
    low = narrowed(out, _values(lane_numbers(), 4, scale, bias, scales))
    high = narrowed(out, _values(lane_numbers() + LANES, 4, scale, bias, scales))
    for position in range(start, start + width, 2 * LANES):
        pairs = read(codes, position >> 1)
        write_pairs(out, position, look_up(low, high, pairs), look_up(low, high, pairs >> 4))


@inline
def _read_stream(codes: Array, position: int, size: int) -> Scalar:
    """Unpacks eight codes of `size` bits, each into the lowest bits of a lane."""
    first = position // LANES * size
    stream = u64(0)
    for byte in range(size):
        stream |= u64(codes[first + byte]) << u64(8 * byte)
    halves = where(lane_numbers() < 4, u32(stream), u32(stream >> u64(4 * size)))
    return halves >> (lane_numbers() & 3) * size


@jit
def decode(codes: Array, scales: Array, biases: Array, code_bits: int, out: Array) -> None:
    width = out.size // scales.size
    for group in range(scales.size):
        start = group * width
        scale = load(scales, group)
        bias = load(biases, group)
        if code_bits == 4:
            _read_nibbles(codes, start, width, scale, bias, scales, out)
            continue
        for position in range(start, start + width, LANES):
            values = _values(_read_stream(codes, position, code_bits), code_bits, scale, bias, scales)
            write(out, position, narrowed(out, values))
