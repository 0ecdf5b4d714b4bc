"""Encoders that try several scales for each group, and keep the one with the least weighted squared error.

`weight` is a matrix, and `importance` has one float32 for each of its columns. Each candidate is a lane, and its
error is summed in the order of the columns, so the choice does not depend on the width of the processor's vectors.
The results are laid out as those of the encoders in `integer.py` and `fp4.py`.
"""

from lazyckpt_kernels.cpu.fp4 import encode_sixteen
from lazyckpt_kernels.cpu.integer import fit
from lazyckpt_kernels.cpu.lanes import as_floats, bits, floats, largest, where
from lazyckpt_kernels.cpu.numerics import (
    INFINITY_BITS,
    TO_INTEGER,
    Array,
    Scalar,
    amax_bits,
    bits_of,
    f32,
    float_of,
    from_e4m3,
    i32,
    inline,
    jit,
    load,
    narrow,
    round_like,
    to_e4m3,
    u32,
)
from lazyckpt_kernels.cpu.spans import lane_numbers, rounded_like

_LARGEST_E4M3 = 0x7E


@inline
def least_error(errors: Scalar, numbers: Scalar) -> Scalar:
    """The least error, with its candidate's number in place of its last four bits. NaN counts as infinity."""
    keys = min(bits(errors) & 0x7FFFFFF0, INFINITY_BITS) | numbers
    return u32(u32(0x7FFFFFFF) - largest(0x7FFFFFFF - keys))


@inline
def _integer_errors(values: Array, importance: Array, scales: Scalar, lowest: Scalar, highest: Scalar) -> Scalar:
    inverses = 1.0 / scales
    errors = floats(lane_numbers() & 0)
    for index in range(values.size):
        steps = load(values, index) * inverses
        miss = steps - ((min(max(steps, lowest), highest) + TO_INTEGER) - TO_INTEGER)
        errors = errors + miss * miss * importance[index]
    return errors


@inline
def _best_integer_scale(values: Array, importance: Array, usual: Scalar, zero: Scalar, code_bits: int) -> Scalar:
    """The best of sixteen multiples of the usual scale, which is one of them."""
    half = f32(1 << (code_bits - 1))
    stride = f32(1 / 30) if code_bits == 4 else f32(1 / 256)
    best = u32(0xFFFFFFFF)
    for first in range(0, 16, 8):
        numbers = lane_numbers() + first
        scales = rounded_like(values, (1.0 + (3.0 - as_floats(numbers)) * stride) * usual)
        errors = _integer_errors(values, importance, scales, -half - zero, half - f32(1) - zero)
        ratios = scales / usual
        best = min(best, least_error(errors * ratios * ratios, numbers))
    scale = round_like(values, (f32(1) + (f32(3) - f32(best & u32(15))) * stride) * usual)
    return scale if 0 < bits_of(scale) < u32(INFINITY_BITS) else usual


@inline
def _integer_code(value: Scalar, scale: Scalar, zero: Scalar, half: Scalar) -> Scalar:
    """A value's integer code plus `half`, in the low byte of the result."""
    steps = value / scale
    lowest = -half - zero
    highest = half - f32(1) - zero
    steps = steps if steps > lowest else lowest
    steps = steps if steps < highest else highest
    return bits_of((steps + TO_INTEGER) + (half + zero))


@jit
def integers(
    weight: Array,
    importance: Array,
    code_bits: int,
    asymmetric: int,
    epsilon: float,
    codes: Array,
    scales: Array,
    zeros: Array,
    invalid: Array,
) -> None:
    """Quantizes like `integer.encode`, with a searched scale. The zero point stays as it is."""
    columns = weight.shape[1]
    width = columns // scales.shape[1]
    half = f32(1 << (code_bits - 1))
    for row in range(weight.shape[0]):
        for group in range(scales.shape[1]):
            start = group * width
            values = weight[row, start : start + width]
            usual, zero = fit(values, code_bits, asymmetric, invalid)
            scale = f32(epsilon)
            if usual > 0:
                scale = _best_integer_scale(values, importance[start : start + width], usual, zero, code_bits)
            scales[row, group] = narrow(scales[row], scale)
            zeros[row, group] = i32(zero + half)
            out = codes[row, (start * code_bits) >> 3 :]
            if code_bits == 8:
                for index in range(width):
                    out[index] = _integer_code(load(values, index), scale, zero, half)
                continue
            for pair in range(width >> 1):
                low = _integer_code(load(values, 2 * pair), scale, zero, half)
                high = _integer_code(load(values, 2 * pair + 1), scale, zero, half)
                out[pair] = u32(low | u32(high << u32(4)))
            if width & 1:
                out[width >> 1] = _integer_code(load(values, width - 1), scale, zero, half)
        for padding in range((columns * code_bits + 7) >> 3, codes.shape[1]):
            codes[row, padding] = 0


@inline
def _best_fp4_lane(values: Array, importance: Array, steps: Scalar, usual_step: Scalar) -> Scalar:
    inverses = 1.0 / steps
    errors = floats(lane_numbers() & 0)
    for index in range(values.size):
        scaled = abs(load(values, index)) * inverses
        clipped = min(scaled, 6.0)
        # E2M1 keeps one bit after the first, and adding 2^22 times the power of two rounds off the rest.
        shifter = floats(max(bits(clipped) & INFINITY_BITS, 127 << 23) + (22 << 23))
        miss = scaled - ((clipped + shifter) - shifter)
        errors = errors + miss * miss * importance[index]
    ratios = steps / usual_step  # The steps' own squares could underflow.
    return least_error(errors * ratios * ratios, lane_numbers()) & u32(15)


@inline
def _e4m3_values(codes: Scalar) -> Scalar:
    return floats(where(codes < 8, bits(as_floats(codes) * 2.0**-9), (codes << 20) + (120 << 23)))


@jit
def nvfp4(weight: Array, importance: Array, global_scale: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to NVFP4 with the best of eight E4M3 scales, from one below the usual one upwards."""
    overall = global_scale[0]
    for row in range(weight.shape[0]):
        for block in range(scales.shape[1]):
            start = block * 16
            values = weight[row, start : start + 16]
            amax = amax_bits(values, 0)
            if amax >= u32(INFINITY_BITS):
                invalid[0] = 1
            usual = u32(to_e4m3(overall * (float_of(amax) / f32(6))))
            first = min(max(usual, u32(2)) - u32(1), u32(_LARGEST_E4M3 - 7))
            steps = _e4m3_values(lane_numbers() + first) / overall
            scale = first + _best_fp4_lane(values, importance[start : start + 16], steps, from_e4m3(first) / overall)
            scales[row, block] = scale
            encode_sixteen(weight[row], start, from_e4m3(scale) / overall, codes[row])


@jit
def mxfp4(weight: Array, importance: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to MXFP4 with the best of three scales: the one that maps amax into [4, 8), and its neighbours."""
    for row in range(weight.shape[0]):
        for block in range(scales.shape[1]):
            start = block * 32
            values = weight[row, start : start + 32]
            amax = amax_bits(values, 0)
            if amax >= u32(INFINITY_BITS):
                invalid[0] = 1
            first = min(max(amax >> u32(23), u32(4)) - u32(3), u32(250))
            steps = floats(min(lane_numbers(), 2) + first << 23)
            lane = _best_fp4_lane(values, importance[start : start + 32], steps, float_of(u32(first << u32(23))))
            scales[row, block] = first + lane
            step = float_of(u32((first + lane) << u32(23)))
            encode_sixteen(weight[row], start, step, codes[row])
            encode_sixteen(weight[row], start + 16, step, codes[row])
