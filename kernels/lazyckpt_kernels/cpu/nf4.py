"""Four-bit table codes in blocks of a flat tensor: bitsandbytes' NF4 and FP4, and ModelOpt's NF4.

`block` is a multiple of 16, and the last block may be short. `bounds` are 15 ascending float32, and a value's code is
the number of them below it. The first of two codes is the high nibble.
A kernel sets `invalid[0]` when it meets NaN or infinity.
"""

import numpy as np

from lazyckpt_kernels.cpu.lanes import (
    LANES,
    floats,
    gather_words,
    narrowed,
    read,
    read_widened_pairs,
    where,
    write,
)
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    amax_bits,
    f32,
    float_of,
    i32,
    inline,
    jit,
    round_like,
    u32,
)
from lazyckpt_kernels.cpu.spans import (
    PAIRS,
    gather,
    lane_numbers,
    look_up,
    pick,
    read_eight,
    read_sixteen,
    rounded_like,
    write_eight,
    write_sixteen,
)

GROUP = 256
"""The number of blocks whose scales are quantized together."""

_SMALLEST_SCALE = f32(1e-38)
_LAST_BIN = f32(65535)


@inline
def _search_tree(bounds: Array) -> Scalar:
    """Splits the table's bounds into two vectors for the binary search: the even ones, and the seven odd ones."""
    return gather_words(bounds, 0, 2), gather(bounds, min(lane_numbers() * 2 + 1, 13))


@inline
def _codes(values: Scalar, tree: Scalar) -> Scalar:
    """The nearest table code of each lane, by a binary search."""
    even, odd = tree
    pair = where(values > floats(pick(odd, (odd & 0) + 3)), 4, 0)
    pair = pair | where(values > floats(pick(odd, pair | 1)), 2, 0)
    pair = pair | where(values > floats(pick(odd, pair)), 1, 0)
    return pair + pair | where(values > floats(pick(even, pair)), 1, 0)


@inline
def _scaled(table: Array, scale: Scalar, out: Array) -> Scalar:
    """The sixteen values that a block can hold, as `out` stores them."""
    return narrowed(out, floats(read(table, 0)) * scale), narrowed(out, floats(read(table, LANES)) * scale)


@inline
def _measure(values: Array, block: int, first: int, last: int, absmax: Array, invalid: Array) -> None:
    for number in range(first, last):
        largest = amax_bits(values[number * block : (number + 1) * block], 0)
        if largest >= u32(INFINITY_BITS):
            invalid[0] = 1
        absmax[number] = float_of(largest)


@jit
def block_maxima(weight: Array, block: int, absmax: Array, invalid: Array) -> None:
    """The largest magnitude, as float32, in each block of each row of 2-D `weight`."""
    for row in range(weight.shape[0]):
        _measure(weight[row], block, 0, absmax.shape[1], absmax[row], invalid)


@jit
def sum_groups(absmax: Array, sums: Array) -> None:
    """The float64 sum of each 256 entries in each row."""
    for row in range(absmax.shape[0]):
        for group in range(sums.shape[1]):
            values = absmax[row, group * GROUP : (group + 1) * GROUP]
            total = 0.0
            for index in range(values.size):
                total += np.float64(values[index])
            sums[row, group] = total


@jit
def encode(weight: Array, block: int, bounds: Array, codes: Array, absmax: Array, invalid: Array) -> None:
    """Quantizes a 1-D array as bitsandbytes does: it multiplies a whole block, and divides a short last one."""
    whole = weight.size // block
    tree = _search_tree(bounds)
    # Scales come first for a run of blocks, so that no block waits for its own reduction.
    for first in range(0, absmax.size, 32):
        _measure(weight, block, first, min(first + 32, absmax.size), absmax, invalid)
        for number in range(first, min(first + 32, whole)):
            multiplier = f32(1) / max(absmax[number], _SMALLEST_SCALE)
            for index in range(number * block, (number + 1) * block, PAIRS):
                even, odd = read_widened_pairs(weight, index)
                high = even * multiplier
                low = odd * multiplier
                write(codes, index >> 1, _codes(high, tree) << 4 | _codes(low, tree))
    if whole < absmax.size:
        scale = absmax[whole] = max(absmax[whole], _SMALLEST_SCALE)
        for index in range(whole * block, weight.size, PAIRS):
            high, low = read_sixteen(weight, index, weight.size)
            write_eight(codes, index >> 1, codes.size, _codes(high / scale, tree) << 4 | _codes(low / scale, tree))


@jit
def encode_scales(absmax: Array, offset: Array, bins: Array, codes: Array, nested: Array) -> None:
    """Double quantization of `absmax - offset[0]`. `bins` has the code for each of 65,536 steps from -1 to 1."""
    for group in range(nested.size):
        values = absmax[group * GROUP : (group + 1) * GROUP]
        out = codes[group * GROUP : (group + 1) * GROUP]
        largest = f32(0)
        for index in range(values.size):
            largest = max(largest, abs(values[index] - offset[0]))
        nested[group] = largest
        multiplier = f32(1) / largest
        for index in range(values.size):
            ratio = (values[index] - offset[0]) * multiplier
            ratio = min(ratio, f32(1)) if ratio > f32(-1) else f32(-1)  # Zero times infinity takes the first bin.
            out[index] = bins[i32((ratio + f32(1)) * f32(0.5) * _LAST_BIN + f32(0.5))]


@jit
def decode_scales(codes: Array, table: Array, nested: Array, group: int, offset: Array, absmax: Array) -> None:
    """Undoes double quantization: `table[code] * nested + offset[0]`, with a `nested` for each `group` codes."""
    for number in range(nested.size):
        values = codes[number * group : (number + 1) * group]
        out = absmax[number * group : (number + 1) * group]
        for index in range(values.size):
            out[index] = table[values[index]] * nested[number] + offset[0]


@jit
def decode(codes: Array, absmax: Array, block: int, table: Array, out: Array) -> None:
    """Dequantizes a 1-D array: `table[code] * absmax`, in float32."""
    for number in range(absmax.size):
        low, high = _scaled(table, absmax[number], out)
        for index in range(number * block, min((number + 1) * block, out.size), PAIRS):
            pairs = read_eight(codes, index >> 1, codes.size)
            write_sixteen(out, index, out.size, look_up(low, high, pairs >> 4), look_up(low, high, pairs))


@jit
def round_trip(weight: Array, block: int, absmax: Array, means: Array, bounds: Array, table: Array, out: Array) -> None:
    """Fake-quantizes each row of a bfloat16 matrix to ModelOpt's NF4, with every step rounded to bfloat16.

    `absmax` is from `block_maxima`, and `means` has one float32 for each row. A short group is padded with zeros.
    """
    length = weight.shape[1]
    tree = _search_tree(bounds)
    for row in range(weight.shape[0]):
        values = weight[row]
        target = out[row]
        mean = means[row]
        for first in range(0, absmax.shape[1], GROUP):
            maxima = absmax[row, first : first + GROUP]
            spread = mean if maxima.size < GROUP else f32(0)
            for number in range(maxima.size):
                spread = max(spread, abs(round_like(weight, maxima[number] - mean)))
            factor = round_like(weight, round_like(weight, f32(1) / spread) * f32(127))
            for number in range(maxima.size):
                steps = round_like(weight, maxima[number] - mean) * factor
                steps = min(max(round_like(weight, steps), f32(-127)), f32(127)) if steps == steps else f32(0)
                steps = (steps + TO_INTEGER) - TO_INTEGER
                low, high = _scaled(table, round_like(weight, round_like(weight, steps / factor) + mean), out)
                start = (first + number) * block
                largest = maxima[number]
                for index in range(start, min(start + block, length), PAIRS):
                    even, odd = read_sixteen(values, index, length)
                    left = _codes(rounded_like(weight, even / largest), tree)
                    right = _codes(rounded_like(weight, odd / largest), tree)
                    write_sixteen(target, index, length, look_up(low, high, left), look_up(low, high, right))
