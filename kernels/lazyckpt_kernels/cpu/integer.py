"""Integer codes with a scale and a zero point for each group: compressed-tensors, GPTQ, AWQ and bitsandbytes' int8.

Arrays are 2-D. Packed fields start at the lowest bit. A decoder rounds each product to the scales' type, as the
formats' own decoders do, and then to the output's.
"""

import numpy as np

from lazyckpt_kernels.cpu.lanes import LANES, as_floats, floats, gather_words, narrowed
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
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
    round_like,
    round_modest_like,
    u32,
)
from lazyckpt_kernels.cpu.spans import (
    PAIRS,
    gather,
    lane_numbers,
    look_up,
    read_eight,
    rounded_like,
    write_eight,
    write_sixteen,
)

_NEGATIVE_ZERO = 0x80000000


@inline
def _range_around_zero(values: Array) -> tuple[Scalar, Scalar]:
    """The least and the greatest of zero and `values`. Comparing bits lets the loop vectorise."""
    low_bits = u32(_NEGATIVE_ZERO)
    high_bits = i32(0)
    for index in range(values.size):
        value_bits = bits_of(load(values, index))
        low_bits = max(low_bits, value_bits)
        high_bits = max(high_bits, i32(value_bits))
    low = float_of(low_bits) + f32(0)  # Adding zero makes a negative zero positive.
    return low, float_of(u32(high_bits))


@inline
def fit(values: Array, bits: int, asymmetric: int, invalid: Array) -> tuple[Scalar, Scalar]:
    """The scale and the zero point of one group."""
    half = f32(1 << (bits - 1))
    steps = f32((1 << bits) - 1)
    amax = amax_bits(values, 0)
    zero = f32(0)
    if asymmetric:
        low, high = _range_around_zero(values)
        scale = round_like(values, round_like(values, high - low) / steps)
        if low < 0 or scale > 0:
            zero = round_like(values, -half - round_like(values, low / scale))
            zero = (min(max(zero, -half), half - f32(1)) + TO_INTEGER) - TO_INTEGER
    else:
        scale = round_like(values, float_of(amax) / (steps * f32(0.5)))
    if amax >= u32(INFINITY_BITS) or not scale < np.inf:
        invalid[0] = 1
        zero = f32(0)
    return scale, zero


@inline
def _code(values: Array, index: int, scale: Scalar, asymmetric: int, zero: Scalar, half: Scalar) -> Scalar:
    """A value's code plus `half`, in the low byte of the result."""
    steps = round_modest_like(values, load(values, index) / scale)
    if asymmetric:
        steps = round_modest_like(values, steps + zero)
    # Unlike `min` and `max` of floats, each of these is a single instruction.
    highest = half - f32(1)
    steps = steps if steps > -half else -half
    steps = steps if steps < highest else highest
    return bits_of(steps + (TO_INTEGER + half))


@inline
def _encode_group(values: Array, bits: int, scale: Scalar, asymmetric: int, zero: Scalar, out: Array) -> None:
    half = f32(1 << (bits - 1))
    if bits == 8:
        for index in range(values.size):
            out[index] = _code(values, index, scale, asymmetric, zero, half)
        return
    for pair in range(values.size >> 1):
        low = _code(values, 2 * pair, scale, asymmetric, zero, half)
        high = _code(values, 2 * pair + 1, scale, asymmetric, zero, half)
        out[pair] = u32(low | u32(high << u32(4)))
    if values.size & 1:
        out[values.size >> 1] = _code(values, values.size - 1, scale, asymmetric, zero, half)


@jit
def encode(
    weight: Array, bits: int, asymmetric: int, epsilon: float, codes: Array, scales: Array, zeros: Array, invalid: Array
) -> None:
    """Quantizes to 4 or 8 bits as compressed-tensors does, with every step rounded to the weight's type.

    Each row has `scales.shape[1]` equal groups, of even size if there are several. `codes` and
    `zeros` are uint8 and hold their values plus 2^(bits-1). `zeros` are not packed.
    Sets `invalid[0]` on NaN, infinity or an infinite range.

    The rule is `calculate_qparams` in
    https://github.com/vllm-project/compressed-tensors/blob/main/src/compressed_tensors/quantization/utils/helpers.py
    """
    columns = weight.shape[1]
    width = columns // scales.shape[1]
    half = f32(1 << (bits - 1))
    for row in range(weight.shape[0]):
        row_scales = scales[row]
        # All scales come first, so that no group waits for its own reduction.
        for group in range(row_scales.size):
            values = weight[row, group * width : (group + 1) * width]
            scale, zero = fit(values, bits, asymmetric, invalid)
            row_scales[group] = narrow(row_scales, f32(epsilon) if scale == 0 else scale)
            zeros[row, group] = i32(zero + half)
        for group in range(row_scales.size):
            values = weight[row, group * width : (group + 1) * width]
            zero = f32(zeros[row, group]) - half
            out = codes[row, (group * width * bits) >> 3 :]
            _encode_group(values, bits, load(row_scales, group), asymmetric, zero, out)
        for padding in range((columns * bits + 7) >> 3, codes.shape[1]):
            codes[row, padding] = 0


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
    """Which nibble of its word holds a row. AWQ stores the even rows, then the odd ones."""
    return (row >> 1 & 3) | (row & 1) << 2


@jit
def unpack_rows(words: Array, bits: int, interleaved: int, increment: int, values: Array, wrapped: Array) -> None:
    """The reverse of `pack_rows` for 1 to 8 bits, or in AWQ's order if `interleaved`.

    `increment` is added to each word first; `wrapped[0]` is set where that overflows a field.
    """
    for row in range(values.shape[0]):
        position = ((row & ~7) | _awq_field(row) if interleaved else row) * bits
        band = position >> 5
        shift = position & 31
        mask = (1 << bits) - 1
        for column in range(values.shape[1]):
            word = np.int64(words[band, column]) & 0xFFFFFFFF
            if shift + bits > 32:
                word |= np.int64(words[band + 1, column]) << 32
            if increment and (word >> shift & mask) == mask:
                wrapped[0] = 1
            values[row, column] = (word + increment) >> shift & mask


@jit
def unpack_columns(codes: Array, bits: int, values: Array) -> None:
    """Unpacks the fields of 1 to 8 bits along each row of uint8 `codes`, into one uint8 each."""
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            index = column * bits >> 3
            shift = column * bits & 7
            field = np.int64(codes[row, index])
            if shift + bits > 8:
                field |= np.int64(codes[row, index + 1]) << 8
            values[row, column] = field >> shift & ((1 << bits) - 1)


@inline
def _decoded(codes: Scalar, zero: Scalar, scale: Scalar, factor: float, scales: Array, out: Array) -> Scalar:
    return narrowed(out, rounded_like(scales, (as_floats(codes) - zero) * scale) * factor)


@inline
def _nibble_table(zero: Scalar, scale: Scalar, factor: float, scales: Array, out: Array) -> Scalar:
    """The sixteen values that a group can hold, as `out` stores them."""
    low = _decoded(lane_numbers(), zero, scale, factor, scales, out)
    return low, _decoded(lane_numbers() + LANES, zero, scale, factor, scales, out)


@inline
def _decode_bytes(codes: Array, zero: Scalar, scale: Scalar, factor: Scalar, scales: Array, out: Array) -> None:
    for index in range(out.size):
        product = round_modest_like(scales, (f32(i32(codes[index])) - zero) * scale)
        out[index] = narrow(out, product * factor)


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
    """Dequantizes `(code - zero - offset) * scale * factor`, with a scale and a zero for each block.

    `codes` are uint8 holding fields of 4 or 8 bits, or int8; `zeros` are uint8 or int8. With 4 bits, several
    blocks in a row need an even `width`. Row 0 is row `first_row` of its block.
    """
    for row in range(out.shape[0]):
        band = (first_row + row) // height
        source = codes[row]
        target = out[row]
        row_scales = scales[band]
        for number in range(row_scales.size):
            scale = load(row_scales, number)
            zero = f32(np.int64(zeros[band, number]) + offset)
            start = number * width
            stop = min(start + width, target.size)
            if bits == 8:
                _decode_bytes(source[start:stop], zero, scale, f32(factor), scales, target[start:stop])
            else:
                low, high = _nibble_table(zero, scale, factor, scales, out)
                for column in range(start, stop, PAIRS):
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
    """Dequantizes `(code - zero - offset) * scale`, where int32 `groups` gives each column's group.

    Rows of `codes` are whole words. `spare` is float32 `[2, scales.shape[1]]`.
    Sets `invalid[0]`, and may stop, if a group does not exist.
    """
    columns = out.shape[1]
    count = scales.shape[1]
    width = 0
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
        source = codes[row]
        target = out[row]
        row_scales = scales[row]
        steps = spare[0]
        points = spare[1]
        for number in range(count):
            steps[number] = load(row_scales, number)
            points[number] = np.int64(zeros[row, number]) + offset
        for column in range(0, columns, LANES):
            if bits == 8:
                found = read_eight(source, column, columns)
            else:
                found = gather_words(source, column >> 1, 0) >> lane_numbers() * 4 & 0xF
            numbers = read_eight(groups, column, columns)
            zero = floats(gather(points, numbers))
            scale = floats(gather(steps, numbers))
            write_eight(target, column, columns, _decoded(found, zero, scale, 1.0, scales, out))


@jit
def decode_interleaved(words: Array, scales: Array, zeros: Array, width: int, out: Array) -> None:
    """Dequantizes AWQ's `(code - zero) * scale`. A row of int32 `words` holds eight rows of codes."""
    for row in range(out.shape[0]):
        source = words[row >> 3]
        target = out[row]
        row_scales = scales[row]
        shift = 4 * _awq_field(row)
        for number in range(row_scales.size):
            low, high = _nibble_table(f32(zeros[row, number]), load(row_scales, number), 1.0, scales, out)
            stop = min((number + 1) * width, target.size)
            for column in range(number * width, stop, LANES):
                write_eight(target, column, stop, look_up(low, high, read_eight(source, column, stop) >> shift))
