"""Encoders for MLX's float modes, which choose scales and codes as `mx.quantize` does on a CPU.

Arrays are 1-D. An encoder sets `invalid[0]` when it meets NaN or infinity. `fp4` and `fp8` have the decoders.
"""

from lazyckpt_kernels.cpu.fp4 import codes_ties_even, magnitudes_of_sixteen
from lazyckpt_kernels.cpu.lanes import STACK_FLOATS, largest, read_widened_pairs, stack_floats, write
from lazyckpt_kernels.cpu.numerics import (
    E4M3_MAX,
    INFINITY_BITS,
    Array,
    Scalar,
    bits_of,
    f32,
    float_of,
    from_e4m3,
    inline,
    jit,
    load,
    round_like,
    to_e4m3,
    u32,
)
from lazyckpt_kernels.cpu.spans import rounded_like

_E2M1_MAX = f32(6)


@inline
def _largest_of_32(weight: Array, start: int) -> Scalar:
    return float_of(largest(max(magnitudes_of_sixteen(weight, start), magnitudes_of_sixteen(weight, start + 16))))


@inline
def _exponent(weight: Array, amax: Scalar, largest_code: Scalar) -> Scalar:
    """The byte of the least power of two that is at least `amax / largest_code`, as the weight's type rounds that."""
    return u32(bits_of(round_like(weight, amax / largest_code)) + u32(0x7FFFFF)) >> u32(23)


@inline
def _reciprocal(exponent: Scalar) -> Scalar:
    """One over the power of two of this byte. A group whose scale is zero is not scaled."""
    return float_of(u32(u32(u32(254) - exponent) << u32(23))) if exponent else f32(1)


@inline
def _write_sixteen(weight: Array, start: int, even: Scalar, odd: Scalar, codes: Array) -> None:
    low = codes_ties_even(rounded_like(weight, even), f32(0))
    high = codes_ties_even(rounded_like(weight, odd), f32(0))
    write(codes, start >> 1, low | high << 4)


@jit
def encode_mxfp4(weight: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to 4-bit floats, with a power-of-two scale for each 32."""
    multipliers = stack_floats()
    for first in range(0, scales.size, STACK_FLOATS):
        batch = scales[first : first + STACK_FLOATS]
        for group in range(batch.size):
            amax = _largest_of_32(weight, (first + group) * 32)
            if bits_of(amax) >= u32(INFINITY_BITS):
                invalid[0] = 1
            exponent = u32(_exponent(weight, amax, _E2M1_MAX))
            batch[group] = exponent
            multipliers[group] = _reciprocal(exponent)
        for half in range(2 * batch.size):
            start = first * 32 + half * 16
            even, odd = read_widened_pairs(weight, start)
            _write_sixteen(weight, start, even * multipliers[half >> 1], odd * multipliers[half >> 1], codes)


@jit
def encode_nvfp4(weight: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to 4-bit floats, with an FP8 scale for each 16, and none for the whole weight."""
    steps = stack_floats()
    for first in range(0, scales.size, STACK_FLOATS):
        batch = scales[first : first + STACK_FLOATS]
        for group in range(batch.size):
            amax = largest(magnitudes_of_sixteen(weight, (first + group) * 16))
            if amax >= u32(INFINITY_BITS):
                invalid[0] = 1
            scale = u32(to_e4m3(round_like(weight, float_of(amax) / _E2M1_MAX)))
            batch[group] = scale
            steps[group] = from_e4m3(scale) if scale else float_of(u32(INFINITY_BITS))  # All codes are then 0.
        for group in range(batch.size):
            start = (first + group) * 16
            even, odd = read_widened_pairs(weight, start)
            _write_sixteen(weight, start, even / steps[group], odd / steps[group], codes)


@jit
def encode_mxfp8(weight: Array, codes: Array, scales: Array, invalid: Array) -> None:
    """Quantizes to FP8 (E4M3), with a power-of-two scale for each 32."""
    for group in range(scales.size):
        start = group * 32
        amax = _largest_of_32(weight, start)
        if bits_of(amax) >= u32(INFINITY_BITS):
            invalid[0] = 1
        exponent = u32(_exponent(weight, amax, E4M3_MAX))
        scales[group] = exponent
        multiplier = _reciprocal(exponent)
        values = weight[start : start + 32]
        out = codes[start : start + 32]
        for index in range(32):
            out[index] = to_e4m3(round_like(weight, load(values, index) * multiplier))
