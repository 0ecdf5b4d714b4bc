"""MXFP4 and NVFP4: E2M1 codes, two to a byte with the even element low, and a scale for each 32 or 16.

An encoder sets `invalid[0]` when it meets NaN or infinity. Arrays are 1-D unless a docstring says otherwise.
"""

from lazyckpt_kernels.cpu.lanes import (
    LANES,
    STACK_FLOATS,
    bits,
    floats,
    gather_bytes,
    gather_words,
    largest,
    narrowed,
    read,
    read_widened_pairs,
    scatter_bytes,
    scatter_words,
    stack_floats,
    where,
    widened,
    write,
    write_pairs,
)
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    Array,
    Scalar,
    amax_bits,
    bits_of,
    by_carrier,
    f32,
    float_of,
    from_e4m3,
    inline,
    jit,
    round_like,
    to_e4m3,
    u32,
)

_MAGNITUDE = 0x7FFFFFFF
_NAN_BITS = 0x7FC00000


@inline
def _nearest_even(magnitudes: Scalar) -> Scalar:
    """Rounds to the nearest E2M1 code, with ties to even. Its steps are 0.5, then 1, then 2."""
    halves = bits(magnitudes + 2.0**22) - (149 << 23)
    ones = bits(magnitudes + (2.0**23 + 2)) - (150 << 23)
    twos = bits(magnitudes + (2.0**24 + 8)) - (151 << 23)
    return min(min(halves, ones), min(twos, 7))


@inline
def codes_ties_even(values: Scalar, negative_below: Scalar) -> Scalar:
    return _nearest_even(floats(bits(values) & _MAGNITUDE)) | where(values < negative_below, 8, 0)


@inline
def _codes_ties_away(values: Scalar) -> Scalar:
    # The last bit lifts a tie, and carries nothing else across one.
    return _nearest_even(floats(bits(values) & _MAGNITUDE | 1)) | bits(values) >> 28 & 8


@inline
def _values(codes: Scalar) -> Scalar:
    """Decodes the E2M1 code in the lowest four bits of each lane."""
    normal = floats(((codes & 7) << 22) + (126 << 23))
    return floats(bits(min(normal, normal + normal - 1.0)) | (codes & 8) << 28)


@inline
def magnitudes_of_sixteen(weight: Array, position: int) -> Scalar:
    even, odd = read_widened_pairs(weight, position)
    return max(bits(even) & _MAGNITUDE, bits(odd) & _MAGNITUDE)


@inline
def encode_sixteen(weight: Array, position: int, step: Scalar, codes: Array) -> None:
    even, odd = read_widened_pairs(weight, position)
    low = codes_ties_even(even / step, f32(0))
    high = codes_ties_even(odd / step, f32(0))
    write(codes, position >> 1, low | high << 4)


@inline
def _decode_sixteen(codes: Array, position: int, step: Scalar, zero: Scalar, out: Array) -> None:
    """Decodes sixteen E2M1 codes. `zero` is the value of code 8, which is negative zero."""
    pairs = read(codes, position >> 1)
    even = (_values(pairs) + zero) * step
    odd = (_values(pairs >> 4) + zero) * step
    write_pairs(out, position, narrowed(out, even), narrowed(out, odd))


@inline
def _nearest_exponent(amax: Scalar, most: int) -> Scalar:
    """An MXFP4 block's scale exponent: that of `amax` less 2, rounded up from a significand of 1.75."""
    return max(min((amax + (1 << 21)) >> 23, most), 2) - 2


# compressed-tensors' scale, from amax as bits. It works in the weight's type: a subnormal float16 amax
# rounds to 2^-14 or to zero, which gives a scale of 1. Where it would overflow, we keep the largest scale that
# decodes to finite values.
_compressed_exponent = by_carrier(
    float32=lambda weight, amax: _nearest_exponent(amax, 254),
    uint16=lambda weight, amax: _nearest_exponent(amax, 254),
    int16=lambda weight, amax: 127 if amax < 0x38400000 else _nearest_exponent(max(amax, u32(113 << 23)), 142),
)

# A negative quotient that underflows in the weight's type loses its sign.
_negative_below = by_carrier(
    float32=lambda weight, _: f32(0),
    uint16=lambda weight, _: f32(-(2.0**-134)),
    int16=lambda weight, _: f32(-(2.0**-25)),
)


@jit
def encode_mx(weight: Array, round_up: int, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to MXFP4 by compressed-tensors' rule or, with `round_up`, gpt-oss's: amax / 6 rounded up."""
    multipliers = stack_floats()
    negative_below = _negative_below(weight, 0)
    overall = u32(0)
    for first in range(0, scales.size, STACK_FLOATS):
        batch = scales[first : first + STACK_FLOATS]
        for block in range(batch.size):
            start = (first + block) * 32
            multipliers[block] = float_of(
                largest(max(magnitudes_of_sixteen(weight, start), magnitudes_of_sixteen(weight, start + 16)))
            )
        for block in range(batch.size):
            amax = bits_of(multipliers[block])
            overall = max(overall, amax)
            rounded_up = u32(bits_of(float_of(amax) / f32(6)) + u32(0x7FFFFF)) >> u32(23)
            exponent = u32(rounded_up) if round_up else u32(_compressed_exponent(weight, amax))
            batch[block] = exponent
            multipliers[block] = float_of(u32(u32(u32(254) - exponent) << u32(23)))
        for half in range(2 * batch.size):
            start = first * 32 + half * 16
            multiplier = multipliers[half >> 1]
            even, odd = read_widened_pairs(weight, start)
            if round_up:
                low = _codes_ties_away(even * multiplier)
                high = _codes_ties_away(odd * multiplier)
            else:
                low = codes_ties_even(even * multiplier, negative_below)
                high = codes_ties_even(odd * multiplier, negative_below)
            write(codes, start >> 1, low | high << 4)
    if overall >= u32(INFINITY_BITS):
        invalid[0] = 1


@jit
def decode_mx(codes: Array, scales: Array, out: Array) -> None:
    """Dequantizes MXFP4. Scale byte 0 is 2^-127, and 255 is NaN."""
    for block in range(scales.size):
        exponent = u32(scales[block])
        step = float_of(u32(_NAN_BITS) if exponent == 255 else max(u32(exponent << u32(23)), u32(1 << 22)))
        _decode_sixteen(codes, block * 32, step, f32(-0.0), out)
        _decode_sixteen(codes, block * 32 + 16, step, f32(-0.0), out)


@jit
def encode_mx_transposed(weight: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes `[batch, in, out]` to MXFP4 by gpt-oss's rule, transposing it. 8 must divide `out`.

    The codes are `[batch, out, in / 2]`, and the scales `[batch, out, in / 32]`.
    """
    batches, columns, groups = scales.shape
    for batch in range(batches):
        for group in range(groups):
            for column in range(0, columns, LANES):
                start = (batch * groups + group) * 32 * columns + column
                block = (batch * columns + column) * groups + group
                amax = bits(widened(weight, read(weight, start))) & _MAGNITUDE
                for row in range(1, 32):
                    amax = max(amax, bits(widened(weight, read(weight, start + row * columns))) & _MAGNITUDE)
                if largest(amax) >= u32(INFINITY_BITS):
                    invalid[0] = 1
                exponents = (bits(floats(amax) / 6.0) + 0x7FFFFF) >> 23
                scatter_bytes(scales, block, groups, exponents)
                multipliers = floats((254 - exponents) << 23)
                for word in range(4):
                    packed = amax & 0
                    for nibble in range(8):
                        values = widened(weight, read(weight, start + (word * 8 + nibble) * columns))
                        packed = packed | _codes_ties_away(values * multipliers) << 4 * nibble
                    scatter_words(codes, block * 16 + word * 4, groups * 16, packed)


@jit
def decode_mx_transposed(codes: Array, scales: Array, out: Array) -> None:
    """The reverse of `encode_mx_transposed`, with the same shapes."""
    batches, columns, groups = scales.shape
    for batch in range(batches):
        for group in range(groups):
            for column in range(0, columns, LANES):
                start = (batch * groups + group) * 32 * columns + column
                block = (batch * columns + column) * groups + group
                exponents = gather_bytes(scales, block, groups)
                steps = floats(where(exponents == 255, _NAN_BITS, max(exponents << 23, 1 << 22)))
                for word in range(4):
                    packed = gather_words(codes, block * 16 + word * 4, groups * 16)
                    for nibble in range(8):
                        values = _values(packed >> 4 * nibble) * steps
                        write(out, start + (word * 8 + nibble) * columns, narrowed(out, values))


@jit
def row_amax(weight: Array, out: Array, invalid: Array) -> None:
    """The largest magnitude in each row of a matrix, as float32."""
    for row in range(weight.shape[0]):
        amax = amax_bits(weight[row], 0)
        if amax >= u32(INFINITY_BITS):
            invalid[0] = 1
        out[row] = float_of(amax)


@jit
def encode_nv(weight: Array, global_scale: Array, codes: Array, scales: Array) -> None:
    """Quantizes a finite weight to NVFP4 as compressed-tensors does. A step is a scale over `global_scale[0]`."""
    steps = stack_floats()
    overall = global_scale[0]
    for first in range(0, scales.size, STACK_FLOATS):
        batch = scales[first : first + STACK_FLOATS]
        for block in range(batch.size):
            steps[block] = float_of(largest(magnitudes_of_sixteen(weight, (first + block) * 16)))
        for block in range(batch.size):
            nearest = u32(to_e4m3(overall * round_like(weight, steps[block] / f32(6))))
            scale = nearest if nearest else u32(0x20)  # 0.125
            batch[block] = scale
            steps[block] = from_e4m3(scale) / overall
        for block in range(batch.size):
            encode_sixteen(weight, (first + block) * 16, steps[block], codes)


@jit
def decode_nv(codes: Array, scales: Array, global_scale: Array, divide: int, out: Array) -> None:
    """Dequantizes NVFP4. compressed-tensors divides by the global scale. ModelOpt multiplies, and has no -0."""
    steps = stack_floats()
    overall = global_scale[0]
    for first in range(0, scales.size, STACK_FLOATS):
        batch = scales[first : first + STACK_FLOATS]
        for block in range(batch.size):
            scale = from_e4m3(batch[block])
            steps[block] = scale / overall if divide else scale * overall
        for block in range(batch.size):
            _decode_sixteen(codes, (first + block) * 16, steps[block], f32(-0.0) if divide else f32(0), out)
