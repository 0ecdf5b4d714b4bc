"""Integer codes with a scale and a zero point for each group: compressed-tensors, GPTQ, AWQ and bitsandbytes' int8.

Arrays are 2-D. Packed fields start at the lowest bit. A decoder rounds each product to the scales' type, as the
formats' own decoders do, and then to the output's.
"""

import numpy as np

from lazyckpt_kernels.cpu.lanes import LANES, floats, gather_words, largest, narrowed, widened
from lazyckpt_kernels.cpu.lanes import bits as raw_bits
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    by_carrier,
    f32,
    float_of,
    inline,
    jit,
    load,
    narrow,
    round_like,
    u32,
)
from lazyckpt_kernels.cpu.spans import (
    PAIRS,
    gather,
    lane_numbers,
    largest_magnitude_bits,
    look_up,
    read_eight,
    read_sixteen,
    rounded_like,
    write_eight,
    write_sixteen,
)

# Adding this rounds to the nearest even integer, and leaves it in the low bits.
_TO_INTEGER = f32(1.5 * 2**23)


# What moves a byte of this type into 0..255.
_sign_bias = by_carrier(uint8=lambda codes, _: 0, int8=lambda codes, _: 128)


@inline
def _range_around_zero(values: Array, start: int, stop: int) -> tuple[Scalar, Scalar]:
    low = high = floats(lane_numbers() & 0)
    for index in range(start, stop, PAIRS):
        even, odd = read_sixteen(values, index, stop)
        low, high = min(min(even, odd), low), max(max(even, odd), high)
    return float_of(largest(raw_bits(low))), float_of(largest(raw_bits(high)))


@inline
def _fit(
    values: Array, bits: int, asymmetric: int, epsilon: float, scales: Array, zeros: Array, invalid: Array
) -> None:
    half, steps, group = f32(1 << (bits - 1)), f32((1 << bits) - 1), values.size // scales.size
    for number in range(scales.size):
        start = number * group
        amax, zero = largest_magnitude_bits(values, start, start + group), f32(0)
        if asymmetric:
            low, high = _range_around_zero(values, start, start + group)
            scale = round_like(values, round_like(values, high - low) / steps)
            if low < 0 or scale > 0:
                zero = round_like(values, -half - round_like(values, low / scale))
                zero = (min(max(zero, -half), half - f32(1)) + _TO_INTEGER) - _TO_INTEGER
        else:
            scale = round_like(values, float_of(amax) / (steps * f32(0.5)))
        if amax >= u32(INFINITY_BITS) or not scale < np.inf:
            invalid[0], zero = 1, f32(0)
        scales[number] = narrow(scales, f32(epsilon) if scale == 0 else scale)
        zeros[number] = np.int32(zero + half)


@inline
def _codes(weight: Array, quotients: Scalar, asymmetric: int, zero: Scalar, half: Scalar) -> Scalar:
    """In the low byte of each lane."""
    steps = rounded_like(weight, quotients)
    if asymmetric:
        steps = rounded_like(weight, steps + zero)
    return raw_bits(min(max(steps, -half), half - f32(1)) + (_TO_INTEGER + half))


@jit
def encode(
    weight: Array, bits: int, asymmetric: int, epsilon: float, codes: Array, scales: Array, zeros: Array, invalid: Array
) -> None:
    """compressed-tensors' rule for 4 or 8 bits, every step rounded to the weight's type.

    Each row has `scales.shape[1]` equal groups, of even size if there are several. `codes` and `zeros` are uint8 and
    hold their values plus 2^(bits-1); `zeros` are not packed. Sets `invalid[0]` on NaN, infinity or an infinite range.
    """
    columns, half = weight.shape[1], f32(1 << (bits - 1))
    group = columns // scales.shape[1]
    for row in range(weight.shape[0]):
        values, out, row_scales = weight[row], codes[row], scales[row]
        _fit(values, bits, asymmetric, epsilon, row_scales, zeros[row], invalid)
        for number in range(row_scales.size):
            scale, zero, stop = load(row_scales, number), f32(zeros[row, number]) - half, (number + 1) * group
            if bits == 8:
                for column in range(number * group, stop, LANES):
                    quotients = widened(values, read_eight(values, column, stop)) / scale
                    write_eight(out, column, stop, _codes(values, quotients, asymmetric, zero, half))
            else:
                for column in range(number * group, stop, PAIRS):
                    even, odd = read_sixteen(values, column, stop)
                    low = _codes(values, even / scale, asymmetric, zero, half)
                    high = _codes(values, odd / scale, asymmetric, zero, half)
                    write_eight(out, column >> 1, (stop + 1) >> 1, low | high << 4)
        if columns * bits % 8:
            out[columns >> 1] &= 0xF
        for index in range((columns * bits + 7) >> 3, out.size):
            out[index] = 0


@jit
def pack_rows(values: Array, bits: int, words: Array) -> None:
    """Packs each 32 / `bits` rows of uint8 into one row of int32."""
    count = 32 // bits
    for band in range(words.shape[0]):
        for column in range(words.shape[1]):
            word = np.int64(0)
            for field in range(min(count, values.shape[0] - band * count)):
                word |= np.int64(values[band * count + field, column]) << (field * bits)
            words[band, column] = word


@inline
def _awq_field(row: int) -> int:
    return (row >> 1 & 3) | (row & 1) << 2


@jit
def unpack_rows(words: Array, bits: int, interleaved: int, increment: int, values: Array, wrapped: Array) -> None:
    """The reverse of `pack_rows` for 1 to 8 bits, or in AWQ's order if `interleaved`.

    `increment` is added to each word first; `wrapped[0]` is set where that overflows a field.
    """
    for row in range(values.shape[0]):
        position = ((row & ~7) | _awq_field(row) if interleaved else row) * bits
        band, shift, mask = position >> 5, position & 31, (1 << bits) - 1
        for column in range(values.shape[1]):
            word = np.int64(words[band, column]) & 0xFFFFFFFF
            if shift + bits > 32:
                word |= np.int64(words[band + 1, column]) << 32
            if increment and (word >> shift & mask) == mask:
                wrapped[0] = 1
            values[row, column] = (word + increment) >> shift & mask


@jit
def unpack_columns(codes: Array, bits: int, values: Array) -> None:
    """One uint8 for each field of 1 to 8 bits along the rows of uint8 `codes`."""
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            index, shift = column * bits >> 3, column * bits & 7
            field = np.int64(codes[row, index])
            if shift + bits > 8:
                field |= np.int64(codes[row, index + 1]) << 8
            values[row, column] = field >> shift & ((1 << bits) - 1)


@inline
def _as_floats(codes: Scalar) -> Scalar:
    return floats(codes | (150 << 23)) - 2.0**23


@inline
def _decoded(codes: Scalar, zero: Scalar, scale: Scalar, factor: float, scales: Array, out: Array) -> Scalar:
    return narrowed(out, rounded_like(scales, (_as_floats(codes) - zero) * scale) * factor)


@inline
def _nibble_table(zero: Scalar, scale: Scalar, factor: float, scales: Array, out: Array) -> Scalar:
    low = _decoded(lane_numbers(), zero, scale, factor, scales, out)
    return low, _decoded(lane_numbers() + LANES, zero, scale, factor, scales, out)


@jit
def decode(
    codes: Array,
    bits: int,
    scales: Array,
    zeros: Array,
    offset: int,
    factor: float,
    height: int,
    width: int,
    first_row: int,
    out: Array,
) -> None:
    """`(code - zero - offset) * scale * factor`, with a scale and a zero for each `height` by `width` block.

    `codes` are uint8 holding fields of 4 or 8 bits, or int8; `zeros` are uint8 or int8. With 4 bits, several
    blocks in a row need an even `width`. Row 0 is row `first_row` of its block.
    """
    bias = _sign_bias(codes, 0)
    for row in range(out.shape[0]):
        band = (first_row + row) // height
        source, target, row_scales = codes[row], out[row], scales[band]
        for number in range(row_scales.size):
            scale, zero = load(row_scales, number), f32(np.int64(zeros[band, number]) + offset + bias)
            stop = min((number + 1) * width, target.size)
            if bits == 8:
                for column in range(number * width, stop, LANES):
                    found = read_eight(source, column, stop) + bias & 0xFF
                    write_eight(target, column, stop, _decoded(found, zero, scale, factor, scales, out))
            else:
                low, high = _nibble_table(zero, scale, factor, scales, out)
                for column in range(number * width, stop, PAIRS):
                    pairs = read_eight(source, column >> 1, source.size)
                    write_sixteen(target, column, stop, look_up(low, high, pairs), look_up(low, high, pairs >> 4))


@jit
def decode_indexed(
    codes: Array,
    bits: int,
    scales: Array,
    zeros: Array,
    offset: int,
    groups: Array,
    spare: Array,
    out: Array,
    invalid: Array,
) -> None:
    """`(code - zero - offset) * scale`, where 1-D int32 `groups` names each column's group.

    Rows of `codes` are whole words. `spare` is float32 `[2, scales.shape[1]]`.
    Sets `invalid[0]`, and may stop, if a group does not exist.
    """
    columns, count, width = out.shape[1], scales.shape[1], 0
    for column in range(columns):
        if not 0 <= groups[column] < count:
            invalid[0] = 1
            return
        width += groups[column] == 0
    in_order = width > 0 and width % 2 == 0
    for column in range(columns):
        in_order = in_order and groups[column] == column // width
    if in_order:
        decode(codes, bits, scales, zeros, offset, 1.0, 1, width, 0, out)
        return
    for row in range(out.shape[0]):
        source, target, row_scales, steps, points = codes[row], out[row], scales[row], spare[0], spare[1]
        for number in range(count):
            steps[number], points[number] = load(row_scales, number), np.int64(zeros[row, number]) + offset
        for column in range(0, columns, LANES):
            if bits == 8:
                found = read_eight(source, column, columns)
            else:
                found = gather_words(source, column >> 1, 0) >> lane_numbers() * 4 & 0xF
            numbers = read_eight(groups, column, columns)
            zero, scale = floats(gather(points, numbers)), floats(gather(steps, numbers))
            write_eight(target, column, columns, _decoded(found, zero, scale, 1.0, scales, out))


@jit
def decode_interleaved(words: Array, scales: Array, zeros: Array, width: int, out: Array) -> None:
    """AWQ's `(code - zero) * scale`: a row of int32 `words` holds eight rows, in groups of `width` columns."""
    for row in range(out.shape[0]):
        source, target, row_scales, shift = words[row >> 3], out[row], scales[row], 4 * _awq_field(row)
        for number in range(row_scales.size):
            low, high = _nibble_table(f32(zeros[row, number]), load(row_scales, number), 1.0, scales, out)
            stop = min((number + 1) * width, target.size)
            for column in range(number * width, stop, LANES):
                write_eight(target, column, stop, look_up(low, high, read_eight(source, column, stop) >> shift))
