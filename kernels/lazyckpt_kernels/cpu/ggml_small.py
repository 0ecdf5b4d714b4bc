"""Encoders of ggml's linear types with blocks of 32, and of its MXFP4. The arguments are those of `ggml_k`."""

from lazyckpt_kernels.cpu.ggml_blocks import (
    SMALL_BLOCK,
    TILE,
    check_weights,
    choose,
    get,
    low_byte,
    magnitude,
    new_fields,
    new_floats,
    pack,
    pack_small_blocks,
    put,
    reciprocal,
    small_blocks_to_tile,
    sum_of_squares,
    truncated,
    zeros_like,
)
from lazyckpt_kernels.cpu.ggml_fields import CODES, NOT_FINITE, SUB_SCALES, TOO_LARGE
from lazyckpt_kernels.cpu.ggml_search import (
    WEIGHTED_TRIALS,
    bounds,
    extreme,
    search_centred,
    search_with_minimum,
    weigh_by_importance,
)
from lazyckpt_kernels.cpu.lanes import LANES, bits, floats, largest, read, where, widened, write
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    f32,
    float_of,
    i32,
    inline,
    jit,
    to_float16,
    u8,
    u16,
    u32,
)
from lazyckpt_kernels.cpu.spans import MAGNITUDE

_SIGN = 0x80000000
_BELOW_HALF = 0x3EFFFFFF  # Adding this float and truncating rounds halves away from zero, and nothing else.
_LOG2_E = 1.4426950408889634
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12)


@jit
def _round_plainly(x: Array, top: Scalar, has_minimum: int, codes: Array, scales: Array, minimums: Array) -> None:
    if has_minimum:
        low, high = bounds(x, 0, TILE)
        scale = (high - low) / top
        rounder = f32(0.5)
    else:
        half = (top + f32(1)) / f32(2)
        scale = extreme(x, 0, TILE) / -half
        low = zeros_like(scale)
        rounder = half + f32(0.5)
    inverse = reciprocal(scale)
    for place in range(0, TILE, LANES):
        code = (get(x, place) - low) * inverse + rounder
        # The reciprocal of a tiny scale is infinite.
        put(codes, place, choose(magnitude(code) < 64, min(truncated(code), top), zeros_like(code)))
    put(scales, 0, scale)
    put(minimums, 0, low)


@jit
def encode_linear(
    weights: Array, importance: Array, code_bits: int, has_minimum: int, strips: Array, blocks: Array, faults: Array
) -> None:
    """Quantizes to Q4_0, Q4_1, Q5_0 or Q5_1. With `importance`, the weights must be whole rows."""
    x, w, codes, spare = new_floats(), new_floats(), new_floats(), new_floats()
    scales, minimums, variances = new_floats(), new_floats(), new_floats()
    fields = new_fields()
    top = f32((1 << code_bits) - 1)
    variance = f32(0)

    check_weights(weights, faults)
    for first in range(0, blocks.shape[0], LANES):
        count = min(LANES, blocks.shape[0] - first)
        small_blocks_to_tile(weights, first, count, spare, x)
        if importance.size:
            for lane in range(count):
                start = (first + lane) * SMALL_BLOCK
                if start % importance.size == 0:
                    variance = sum_of_squares(weights, start, importance.size) / f32(importance.size)
                variances[lane] = variance
            small_blocks_to_tile(importance, first, count, spare, w)
            weigh_by_importance(x, get(variances, 0), w)
            if has_minimum:
                search_with_minimum(x, w, 0, TILE, top, WEIGHTED_TRIALS, codes, scales, minimums, 0, absolute=False)
            else:
                search_centred(x, w, 0, TILE, f32(1 << (code_bits - 1)), codes, scales, 0)
        else:
            _round_plainly(x, top, has_minimum, codes, scales, minimums)
        pack_small_blocks(codes, scales, minimums, strips, fields, blocks[first : first + count], faults)


@inline
def _peak_bits(weights: Array, start: int) -> Scalar:
    peaks = bits(widened(weights, read(weights, start))) & MAGNITUDE
    for column in range(LANES, SMALL_BLOCK, LANES):
        peaks = max(peaks, bits(widened(weights, read(weights, start + column))) & MAGNITUDE)
    return largest(peaks)


@jit
def encode_q8(weights: Array, blocks: Array, faults: Array) -> None:
    """Quantizes any float type to Q8_0. It packs its own bytes, to be as fast as memory."""
    peaks, inverses = new_fields(), new_floats()
    halves = new_fields()
    size = blocks.shape[1]
    worst_peak = worst_half = u32(0)
    for first in range(0, blocks.shape[0], TILE):
        count = min(TILE, blocks.shape[0] - first)
        for index in range(count):
            peaks[index] = _peak_bits(weights, (first + index) * SMALL_BLOCK)
        for index in range(count):
            scale = float_of(peaks[index]) / f32(127)
            inverse = f32(1) / scale
            inverses[index] = inverse if inverse < float_of(u32(INFINITY_BITS)) else f32(0)
            halves[index] = u16(to_float16(scale))
            worst_peak = max(worst_peak, peaks[index])
            worst_half = max(worst_half, halves[index])
        for index in range(count):
            block = first + index
            blocks[block, 0] = u8(halves[index])
            blocks[block, 1] = u8(halves[index] >> 8)
            for column in range(0, SMALL_BLOCK, LANES):
                scaled = widened(weights, read(weights, block * SMALL_BLOCK + column)) * inverses[index]
                rounded = truncated(scaled + floats(bits(scaled) & _SIGN | _BELOW_HALF))
                write(blocks, block * size + 2 + column, low_byte(rounded))
    if worst_peak >= INFINITY_BITS:
        faults[NOT_FINITE] = 1
    elif worst_half >= 0x7C00:
        faults[TOO_LARGE] = 1


@inline
def _mx_exponent(peak_bits: Scalar) -> Scalar:
    """ggml's MXFP4 scale byte: `floor(log2f(peak)) - 2`, biased, with the logarithm rounded to float32."""
    exponent = i32(peak_bits >> 23)
    next_power = exponent - 126
    shortfall = 1 - float(float_of(u32(peak_bits & 0x7FFFFF | 126 << 23)))
    if f32(next_power - shortfall * _LOG2_E) == next_power:
        exponent += 1
    return i32(max(exponent - 2, 0))


@jit
def encode_mx(weights: Array, strips: Array, blocks: Array, faults: Array) -> None:
    """Quantizes to MXFP4 by ggml's rule, in which a tie goes to the smaller magnitude."""
    fields = new_fields()
    for block in range(blocks.shape[0]):
        peak = _peak_bits(weights, block * SMALL_BLOCK)
        if peak >= INFINITY_BITS:
            faults[NOT_FINITE] = 1
        exponent = _mx_exponent(peak)
        half_scale = float_of(u32(0x200000 << exponent if exponent < 2 else (exponent - 1) << 23))
        fields[SUB_SCALES] = exponent
        for column in range(0, SMALL_BLOCK, LANES):
            values = get(weights, block * SMALL_BLOCK + column)
            best = magnitude(values)
            codes = bits(values) & 0
            for code in range(1, len(_DOUBLED_FP4)):
                error = magnitude(f32(_DOUBLED_FP4[code]) * half_scale - magnitude(values))
                codes = where(error < best, bits(values) >> 28 & 8 | code, codes)
                best = min(error, best)
            write(fields, CODES + column, codes)
        pack(fields, strips, blocks[block])


@jit
def repack_mx(codes: Array, exponents: Array, blocks: Array) -> None:
    """Repacks MXFP4 from neighbours in one byte to ggml's order, in which byte j has elements j and j + 16."""
    for block in range(blocks.shape[0]):
        blocks[block, 0] = exponents[block]
        for pair in range(8):
            early = codes[block, pair]
            late = codes[block, 8 + pair]
            blocks[block, 1 + 2 * pair] = u8(early & 0x0F | late << 4)
            blocks[block, 2 + 2 * pair] = u8(early >> 4 | late & 0xF0)
